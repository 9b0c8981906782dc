"""Vulkan devices in the probe: Mesa's software driver, and a loader with the real interface for cards."""

import pytest

from flodl_modules.module_utils.system.gpus import vulkan
from tests.ggml import ONLY_SOFTWARE, SOFTWARE, needs_mesa

from .support import codes, compile_library, smi_row, told

# An NVIDIA card, an AMD card under two drivers, integrated graphics, and a card of Vulkan 1.1.
LOADER = """
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
typedef struct { int type; void *next; } Head;
typedef struct { Head head; uint8_t uuid[16]; } Ids;
typedef struct { Head head; uint32_t api, driver, vendor, id, kind; char name[256]; } Properties;
typedef struct { uint64_t size; uint32_t flags; } Heap;
typedef struct { Head head; uint32_t kinds, of_kinds[64], count; Heap heaps[16]; } Memory;
typedef struct { Head head; uint64_t allowed[16], used[16]; } Budget;
typedef struct { uint32_t minor, vendor, kind, uuid; } Card;
static Card cards[] = {
    {3, 0x10de, 2, 1}, {3, 0x1002, 2, 2}, {3, 0x1002, 2, 2}, {2, 0x8086, 1, 3}, {1, 5, 2, 4}};
int vkCreateInstance(Head *order, void *allocator, void **instance) {
    if (getenv("HANG")) pause();
    if (getenv("CRASH")) _exit(1);
    *instance = cards; return order->type != 1 ? -1 : 0; }
void vkDestroyInstance(void *instance, void *allocator) {}
int vkEnumeratePhysicalDevices(Card *instance, uint32_t *count, Card **out) {
    for (int i = 0; i < 5; i++) out[i] = instance + i;
    *count = 5; return 0; }
void vkGetPhysicalDeviceProperties2(Card *card, Properties *out) {
    out->api = 1 << 22 | card->minor << 12; out->vendor = card->vendor; out->kind = card->kind;
    strcpy(out->name, "card"); ((Ids *)out->head.next)->uuid[15] = card->uuid; }
void vkGetPhysicalDeviceMemoryProperties2(Card *card, Memory *out) {
    out->count = 3; out->heaps[0] = (Heap){16ull << 30, 0}; out->heaps[1] = (Heap){8ull << 30, 1};
    out->heaps[2] = (Heap){256 << 20, 1}; ((Budget *)out->head.next)->allowed[1] = 6ull << 30; }
"""


@pytest.fixture
def loader(machine, monkeypatch):
    path = machine.root / "libvulkan.so.1"
    monkeypatch.setattr(vulkan, "LOADER", str(path))
    return path


def offered(report):
    return [gpu["index"] for gpu in report["gpus"] if gpu["vendor"] == "vulkan" and gpu["offered"]]


@needs_mesa
def test_the_software_device_is_listed_and_offered_only_where_it_is_named(machine):
    unasked, asked = (machine.probe_nodes("vulkan", env=env) for env in (ONLY_SOFTWARE, SOFTWARE))

    assert [(gpu["arch"], gpu["offered"], gpu["unified"]) for gpu in unasked["gpus"]] == [
        ("software", False, True)
    ]
    assert not unasked["ready"] and "mesa-vulkan-drivers" in told(unasked, "vulkan-missing")
    assert asked["ready"] and offered(asked) == [0] and "llvmpipe" in told(asked, "vulkan-software")


@needs_mesa
def test_a_missing_driver_or_access_to_the_card_is_named(machine, monkeypatch):
    no_driver = machine.probe_nodes("vulkan", env={"VK_ICD_FILENAMES": "/absent.json"})
    assert "no driver finds a device" in told(no_driver, "vulkan-missing")

    (machine.root / "dev/dri").mkdir(parents=True)
    (machine.root / "dev/dri/renderD128").symlink_to("/absent")  # which not even root may open
    assert "group render" in told(machine.probe_nodes("vulkan", env=ONLY_SOFTWARE), "vulkan-missing")

    monkeypatch.setattr(vulkan, "CXX_SYMBOL", (vulkan.CXX_SYMBOL[0], b"GLIBCXX_99"))
    assert "GCC 12" in told(machine.probe_nodes("vulkan", env=SOFTWARE), "vulkan-system-too-old")


def test_a_missing_loader_says_what_to_install(machine, loader):
    report = machine.probe_nodes("vulkan")
    assert codes(report) == ["vulkan-missing"] and "libvulkan1" in told(report, "vulkan-missing")


def test_each_card_is_offered_once_with_its_own_memory(machine, loader):
    compile_library(loader, LOADER)
    report = machine.probe_nodes("vulkan", "vulkan", "vulkan")

    assert report["ready"] and offered(report) == [0, 1, 3]
    card, *_, integrated = report["gpus"]
    assert (card["vram_mb"], card["free_mb"], card["uuid"][-4:]) == (8192, 6144, "0001")
    assert (integrated["arch"], integrated["unified"], integrated["vram_mb"]) == ("intel", True, 24832)
    assert offered(machine.probe_nodes("vulkan", env={vulkan.MASK: "2,4"})) == [2]
    assert "takes 4 Vulkan" in told(machine.probe_nodes(*["vulkan"] * 4), "gpu-missing")


def test_beside_a_cuda_node_vulkan_gets_the_other_makers_cards(machine, loader):
    compile_library(loader, LOADER)
    machine.nvidia(smi_row())
    report = machine.probe_nodes("cuda", "vulkan")
    assert report["ready"] and offered(report) == [1, 3]


@pytest.mark.parametrize(
    ("fault", "words", "timeout"), [("HANG", "no answer", 20), ("CRASH", "crashed", 120)]
)
def test_a_broken_driver_is_named_and_not_loaded_for_other_nodes(machine, loader, fault, words, timeout):
    compile_library(loader, LOADER)
    report = machine.probe_nodes("vulkan", env={fault: "1"}, timeout=timeout)
    assert words in told(report, "vulkan-driver-broken")

    others = machine.probe_nodes("cpu", env={fault: "1"}, any_device=True)
    assert others["ready"] and not [code for code in codes(others) if code.startswith("vulkan")]
