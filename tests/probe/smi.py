"""A stand-in for nvidia-smi. As the real one, it answers only what is asked, and rejects unknown fields.

It is a shell script that starts no other program, so it also runs on a test host, and with an empty PATH.
"""

import shlex

# A well card of each kind, for tests to vary. recorded/ has real ones.
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "compute_cap": "9.0",
    "driver_version": "580.95.05",
    "memory.total": "81559",
    "memory.free": "81080",
    "pstate": "P0",
    "compute_mode": "Default",
    "mig.mode.current": "Disabled",
    "ecc.errors.uncorrected.volatile.total": "0",
    "ecc.errors.uncorrected.aggregate.total": "0",
    "retired_pages.pending": "[N/A]",
    "remapped_rows.pending": "No",
    "remapped_rows.failure": "No",
    "fabric.state": "Completed",
    "fabric.status": "Success",
    "clocks_throttle_reasons.active": "0x0000000000000001",
    "pcie.link.gen.current": "5",
    "pcie.link.gen.max": "5",
    "pcie.link.width.current": "16",
    "pcie.link.width.max": "16",
    "gpu_recovery_action": "None",
    "links": ["26.562 GB/s"] * 18,
}
GEFORCE = {
    **H100,
    **{field: "[N/A]" for field in H100 if field.startswith(("ecc.", "remapped_rows.", "fabric.", "mig."))},
    "name": "NVIDIA GeForce RTX 4090",
    "compute_cap": "8.9",
    "memory.total": "24564",
    "memory.free": "24080",
    "pstate": "P8",
    "pcie.link.gen.current": "1",
    "pcie.link.gen.max": "4",
    "links": [],
}
A100 = {  # under an older driver, which prints numbers for the rows and has another field for a reset
    **{field: value for field, value in H100.items() if field != "gpu_recovery_action"},
    "name": "NVIDIA A100-SXM4-80GB",
    "compute_cap": "8.0",
    "driver_version": "535.161.08",
    "remapped_rows.pending": "0",
    "remapped_rows.failure": "0",
    "fabric.state": "[N/A]",
    "fabric.status": "[N/A]",
    "reset_status.reset_required": "No",
    "links": ["25 GB/s"] * 12,
}
ROW = ("index", "name", "compute_cap", "memory.total", "driver_version", "uuid", "memory.free")
PROCESS = ("gpu_bus_id", "gpu_uuid", "pid", "used_gpu_memory")
NO_LINKS = "NVML: Unable to retrieve NVLink information as all links are inActive"

_QUERY = """
query() {
  IFS=,; for field in $2; do
    value "$1" 0 "$field" || { printf 'Field "%s" is not a valid field to query.\\n\\n' "$field"; exit 2; }
  done
  for row in $3; do
    line=; for field in $2; do value "$1" "$row" "$field"; line="$line${line:+, }$v"; done
    printf '%s\\n' "$line"
  done
}
"""


def bus_id(index):
    return f"00000000:{0x18 + index:02X}:00.0"


def card_of(row):
    """A well card from its row in the probe's first query."""
    first, rest = row.split(", ", 1)
    cells = rest.rsplit(", ", 5) if row.count(", ") > 5 else [*rest.split(", "), "[N/A]", "[N/A]"]
    return {**GEFORCE, "reset_status.reset_required": "No", **dict(zip(ROW, [first, *cells], strict=True))}


def smi_script(*cards):
    """A card is its fields. It may have `links`, `instances` of MIG, and `processes` with their MiB by id."""
    tables = {"gpu": [], "remapped-rows": [], "compute-apps": []}
    listing, links = [], []
    for place, given in enumerate(cards):
        uuid = f"GPU-{place}0000000-5d1c-4a53-8c0e-7d2b6f1e9a44"
        card = {"index": str(place), "uuid": uuid, "pci.bus_id": bus_id(place), **given}
        owner = {"gpu_bus_id": card["pci.bus_id"], "gpu_uuid": card["uuid"]}
        rows = {field: value for field, value in card.items() if field.startswith("remapped_rows.")}
        tables["gpu"].append({key: value for key, value in card.items() if isinstance(value, str)})
        tables["remapped-rows"].append(owner | rows)
        for pid, size in card.get("processes", {}).items():
            tables["compute-apps"].append(owner | {"pid": str(pid), "used_gpu_memory": str(size)})
        title = f"GPU {card['index']}: {card['name']} (UUID: {card['uuid']})"
        instances = enumerate(card.get("instances", ()))
        listing += [title, *(f"  MIG {name:<11} Device  {at}: (UUID: MIG-{at})" for at, name in instances)]
        links += [
            title,
            *([f"\t Link {at}: {speed}" for at, speed in enumerate(card["links"])] or [NO_LINKS]),
        ]
    values = [
        f"{shlex.quote(f'{what} {place} {field}')}) v={shlex.quote(value)};;"
        for what, table in tables.items()
        for place, row in enumerate(table or [dict.fromkeys(PROCESS, "")])
        for field, value in row.items()
    ]
    queries = [
        f"--query-{what}=*' --format=csv,noheader,nounits') "
        f"query {what} \"${{1#*=}}\" '{','.join(map(str, range(len(table))))}';;"
        for what, table in tables.items()
    ]
    return "\n".join(
        [
            'value() { case "$1 $2 $3" in',
            *values,
            "*) return 1;; esac; }",
            _QUERY,
            'case "$*" in',
            *queries,
            f"-L) printf '%s\\n' {shlex.join(listing)};;",
            f"'nvlink --status' | 'nvlink -s') printf '%s\\n' {shlex.join(links)};;",
            "*) echo 'Invalid combination of input arguments. Please run nvidia-smi -h for help.'; exit 2;;",
            "esac\n",
        ]
    )


def install_smi(host, *rows):
    """On a test host."""
    host.write("/usr/local/bin/nvidia-smi", f"#!/bin/sh\n{smi_script(*map(card_of, rows))}", 0o755)
