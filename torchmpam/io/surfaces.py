"""Mesh files. As in 3D Slicer, a file is in LPS unless it is marked ``SPACE=RAS``; those written here are marked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.surface import AnyMesh, Surface, single
from torchmpam.io.files import AnyPath, reading, replacing
from torchmpam.io.grids import FLIP_LPS

SUFFIXES = (".ply", ".stl", ".obj", ".off", ".vtk", ".vtp")

_VTK_SUFFIXES = (".vtk", ".vtp")
_MARK = b"SPACE=RAS"


def read_surface(path: AnyPath) -> Surface:
    """Read PLY, STL, OBJ, OFF, VTK or VTP as triangles in RAS. A closed surface comes back wound outward."""
    with reading(path, "a surface mesh"):
        mesh = _read(Path(path))
        if not mesh.is_watertight:  # STL repeats each vertex for each face, and others do along seams.
            mesh.merge_vertices(merge_tex=True, merge_norm=True)
        if mesh.is_watertight and not mesh.is_volume:
            mesh.fix_normals()
        return Surface(torch.tensor(mesh.vertices, dtype=torch.float32), torch.tensor(mesh.faces))


def read_written_surface(path: Path) -> Surface:
    """One that :func:`write_surface` wrote, which needs no repair. Those of one topology come back with one."""
    with reading(path, "a surface mesh"):
        mesh = _read(path)
        if _suffix(path) != ".stl":
            return Surface(torch.tensor(mesh.vertices, dtype=torch.float32), torch.tensor(mesh.faces))
        # STL has no vertex numbers, so they are counted in the order in which the faces first use them.
        _, first, inverse = np.unique(mesh.triangles.reshape(-1, 3), return_index=True, return_inverse=True, axis=0)
        vertices = torch.tensor(mesh.triangles.reshape(-1, 3)[np.sort(first)], dtype=torch.float32)
        return Surface(vertices, torch.tensor(first.argsort().argsort()[inverse].reshape(-1, 3)))


def write_surface_values(surface: Surface, values: Mapping[str, Tensor], path: AnyPath) -> None:
    """Legacy VTK, with ``(V,)`` values by name, which 3D Slicer and ParaView can colour it by."""
    vertices, faces = surface.vertices.numpy(force=True), surface.faces.numpy(force=True)
    with replacing(path) as scratch, scratch.open("w") as file:
        head = f"# vtk DataFile Version 4.2\n{_MARK.decode()}\nASCII\nDATASET POLYDATA\nPOINTS {len(vertices)} float"
        np.savetxt(file, vertices, "%.4f", header=head, comments="")
        np.savetxt(file, faces, "3 %d %d %d", header=f"POLYGONS {len(faces)} {4 * len(faces)}", comments="")
        file.write(f"POINT_DATA {len(vertices)}\nFIELD values {len(values)}\n")
        for name, each in values.items():
            np.savetxt(file, each.numpy(force=True), "%.6g", header=f"{name} 1 {len(each)} float", comments="")


def _read(path: Path) -> Any:
    """As trimesh's, in RAS."""
    import trimesh

    with path.open("rb") as file:
        is_ras = _MARK in file.read(1024)
    if (suffix := _suffix(path)) in _VTK_SUFFIXES:
        vertices, faces, space = _read_vtk(path)
        mesh, is_ras = trimesh.Trimesh(vertices, faces, process=False), is_ras or space == "RAS"
    else:
        mesh = trimesh.load_mesh(path, file_type=suffix[1:], process=False)
    if not len(mesh.faces) or not np.isfinite(mesh.vertices).all():
        raise InputError("has no faces, or vertices that are not finite; export it again as a surface")
    if not is_ras:
        mesh.vertices = mesh.vertices @ FLIP_LPS[:3, :3]
    return mesh


def write_surface(mesh: AnyMesh, path: AnyPath) -> None:
    """Write one mesh, in the format of the path's suffix, whole or not at all."""
    surface, suffix = single(mesh), _suffix(Path(path))
    vertices, faces = surface.vertices.numpy(force=True), surface.faces.numpy(force=True)
    with replacing(path) as scratch:
        if suffix in _VTK_SUFFIXES:
            _write_vtk(vertices, faces, scratch)
            return
        import trimesh

        content: Any = trimesh.Trimesh(vertices, faces, process=False).export(file_type=suffix[1:])
        scratch.write_bytes(_marked(content.encode() if isinstance(content, str) else content, suffix))


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: is of no known mesh format; use one of {', '.join(SUFFIXES)}")
    return path.suffix.lower()


def _marked(content: bytes, suffix: str) -> bytes:
    if suffix == ".stl":
        return _MARK.ljust(80) + content[80:]
    if suffix == ".ply":
        return content.replace(b"\nelement", b"\ncomment " + _MARK + b"\nelement", 1)
    return content.replace(b"\n", b"\n# " + _MARK + b"\n", 1)


def _vtk(path: Path) -> Any:
    try:
        import vtk
    except ImportError:
        raise InputError(f"{path}: VTK files need the vtk package; run: pip install vtk") from None
    vtk.vtkObject.GlobalWarningDisplayOff()
    return vtk


def _read_vtk(path: Path) -> tuple[np.ndarray, np.ndarray, str]:
    vtk = _vtk(path)
    from vtk.util.numpy_support import vtk_to_numpy

    reader = vtk.vtkXMLPolyDataReader() if _suffix(path) == ".vtp" else vtk.vtkPolyDataReader()
    reader.SetFileName(str(path))
    triangles = vtk.vtkTriangleFilter()
    triangles.SetInputConnection(reader.GetOutputPort())
    triangles.Update()
    data, space = triangles.GetOutput(), reader.GetOutput().GetFieldData().GetAbstractArray("SPACE")
    if not data.GetNumberOfPolys():
        raise InputError("holds no polygons; export it again as a surface")
    faces = vtk_to_numpy(data.GetPolys().GetConnectivityArray()).reshape(-1, 3)
    return vtk_to_numpy(data.GetPoints().GetData()).copy(), faces.copy(), space.GetValue(0) if space else ""


def _write_vtk(vertices: np.ndarray, faces: np.ndarray, path: Path) -> None:
    vtk = _vtk(path)
    from vtk.util.numpy_support import numpy_to_vtk

    data, points, cells, space = vtk.vtkPolyData(), vtk.vtkPoints(), vtk.vtkCellArray(), vtk.vtkStringArray()
    points.SetData(numpy_to_vtk(vertices, deep=True))
    cells.SetData(3, numpy_to_vtk(faces.ravel(), deep=True))
    space.SetName("SPACE")
    space.InsertNextValue("RAS")
    data.SetPoints(points)
    data.SetPolys(cells)
    data.GetFieldData().AddArray(space)
    if _suffix(path) == ".vtp":
        writer = vtk.vtkXMLPolyDataWriter()
    else:
        writer = vtk.vtkPolyDataWriter()
        writer.SetHeader(_MARK.decode())
        writer.SetFileVersion(42)
    writer.SetFileName(str(path))
    writer.SetInputData(data)
    if not writer.Write():
        raise OSError("VTK could not write it")
