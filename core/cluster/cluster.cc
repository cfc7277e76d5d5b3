#include "core/cluster/cluster.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/cluster/efficiency_table.h"
#include "core/cluster/presets.h"
#include "core/graph/status.h"

namespace meshplan {
namespace {

// The limits keep every product and quotient of the time model finite.
absl::Status CheckRange(std::string_view field, double value, double low, double high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return Invalid("cluster.", field, " is ", value, ", but must be from ", low, " to ", high);
}

absl::Status CheckRate(std::string_view field, double value) {
  return CheckRange(field, value, 1, 1e24);
}

absl::Status CheckLink(std::string_view field, const Link& link) {
  RETURN_IF_ERROR(CheckRate(absl::StrCat(field, ".bytes_per_second"), link.bytes_per_second));
  return CheckRange(absl::StrCat(field, ".latency_seconds"), link.latency_seconds, 0, 60);
}

// The fewest edits that make `typed` a beginning of `name`.
int EditsToPrefix(std::string_view typed, std::string_view name) {
  std::vector<int> edits(name.size() + 1);  // By the length of that beginning.
  std::iota(edits.begin(), edits.end(), 0);
  for (char letter : typed) {
    int diagonal = edits[0]++;
    for (size_t i = 1; i < edits.size(); ++i) {
      const int replaced = std::exchange(diagonal, edits[i]) + (letter != name[i - 1]);
      edits[i] = std::min({replaced, edits[i] + 1, edits[i - 1] + 1});
    }
  }
  return std::ranges::min(edits);
}

// Empty unless some of `names` are near.
std::string Suggestion(std::string_view typed, const std::vector<std::string_view>& names) {
  constexpr size_t kLongest = 32;
  if (typed.empty() || typed.size() > kLongest) return "";
  std::vector<std::string_view> nearest;
  int least = static_cast<int>(typed.size() + 1) / 3;
  for (std::string_view name : names) {
    const int edits = EditsToPrefix(typed, name);
    if (edits < least) nearest.clear();
    least = std::min(least, edits);
    if (edits == least) nearest.push_back(name);
  }
  if (nearest.empty()) return "";
  // A model stands for its variants, which have more words.
  const auto words = [](std::string_view name) { return std::ranges::count(name, '-'); };
  const auto fewest = words(std::ranges::min(nearest, {}, words));
  std::erase_if(nearest, [&](std::string_view name) { return words(name) > fewest; });
  return absl::StrCat(" (nearest: ", absl::StrJoin(nearest, " or "), ")");
}

// The preset for a GPU as nvidia-smi lists it: "NVIDIA H100 80GB HBM3, 81559 MiB".
std::optional<std::string> PresetForListing(std::string_view line) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(line, ',');
  int32_t mebibytes = 0;
  if (!absl::SimpleAtoi(absl::StripSuffix(parts.second, "mib"), &mebibytes)) return std::nullopt;
  return PresetFor(parts.first, int64_t{mebibytes} * (1 << 20));
}

}  // namespace

absl::StatusOr<Cluster> PresetCluster(std::string_view field, std::string_view name) {
  const std::string typed = absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
  const std::string wanted = PresetForListing(typed).value_or(typed);
  std::vector<std::string_view> known;
  for (const Cluster& preset : Presets()) {
    if (preset.device.name == wanted) return preset;
    known.push_back(preset.device.name);
  }
  return Invalid(field, ": no preset is named ", Quoted(name), Suggestion(typed, known),
                 "; there are ", absl::StrJoin(known, ", "));
}

absl::StatusOr<Device> PresetDevice(std::string_view name) {
  ASSIGN_OR_RETURN(Cluster preset, PresetCluster("device", name));
  return preset.device;
}

std::optional<std::string> PresetFor(std::string_view hardware, int64_t memory_bytes) {
  const std::vector<std::string> words =
      absl::StrSplit(absl::AsciiStrToLower(hardware), absl::ByAnyChar(" -"));
  std::optional<std::string> best;
  size_t most_words = 0;  // So that "h100-pcie" wins over "h100".
  for (const Cluster& preset : Presets()) {
    const Device& device = preset.device;
    const std::vector<std::string> model =
        absl::StrSplit(device.name.substr(0, device.name.rfind('-')), '-');
    const auto is_listed = [&](const std::string& word) {
      return std::ranges::count(words, word) > 0;
    };
    // A driver keeps a little of the memory, and a slice of a GPU has much less.
    if (model.size() > most_words && std::ranges::all_of(model, is_listed) &&
        std::abs(memory_bytes - device.memory_bytes) < device.memory_bytes / 10) {
      best = device.name;
      most_words = model.size();
    }
  }
  return best;
}

absl::StatusOr<Cluster> ParseCluster(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  const std::vector<std::string_view> counts = absl::StrSplit(parts.second, absl::ByAnyChar("xX"));
  int nodes = 0, devices_per_node = 0;
  if (counts.size() != 2 || !absl::SimpleAtoi(counts[0], &nodes) ||
      !absl::SimpleAtoi(counts[1], &devices_per_node)) {
    return Invalid("cluster: ", Quoted(text),
                   " is not PRESET:NODESxDEVICES, such as h100-80gb:8x8");
  }
  ASSIGN_OR_RETURN(Cluster cluster, PresetCluster("cluster", parts.first));
  cluster.nodes = nodes;
  cluster.devices_per_node = devices_per_node;
  RETURN_IF_ERROR(ValidateCluster(cluster));
  return cluster;
}

absl::Status ValidateCluster(const Cluster& cluster) {
  const Device& device = cluster.device;
  RETURN_IF_ERROR(CheckRange("nodes", cluster.nodes, 1, 1e9));
  RETURN_IF_ERROR(CheckRange("devices_per_node", cluster.devices_per_node, 1, 1e9));
  RETURN_IF_ERROR(CheckRate("device.memory_bytes", device.memory_bytes));
  RETURN_IF_ERROR(CheckRate("device.memory_bytes_per_second", device.memory_bytes_per_second));
  RETURN_IF_ERROR(CheckRate("device.half_flop_per_second", device.half_flop_per_second));
  RETURN_IF_ERROR(CheckRate("device.float_flop_per_second", device.float_flop_per_second));
  RETURN_IF_ERROR(CheckRange("device.matmul_efficiency", device.matmul_efficiency, 0.001, 1));
  RETURN_IF_ERROR(CheckRange("device.attention_efficiency", device.attention_efficiency, 0.001, 1));
  RETURN_IF_ERROR(CheckRange("device.multiprocessors", device.multiprocessors, 1, 1e6));
  RETURN_IF_ERROR(CheckRange("device.context_bytes", device.context_bytes, 0, 1e18));
  RETURN_IF_ERROR(CheckRange("device.blas_workspace_bytes", device.blas_workspace_bytes, 0, 1e12));
  if (device.tf32_flop_per_second != 0) {
    RETURN_IF_ERROR(CheckRate("device.tf32_flop_per_second", device.tf32_flop_per_second));
  }
  RETURN_IF_ERROR(CheckRange("device.memory_efficiency", device.memory_efficiency, 0.001, 1));
  RETURN_IF_ERROR(CheckRange("device.host_call_seconds", device.host_call_seconds, 0, 1));
  RETURN_IF_ERROR(ValidateEfficiencyTable(device.efficiency_table));
  if (cluster.devices_per_node > 1) RETURN_IF_ERROR(CheckLink("intra_node", cluster.intra_node));
  if (cluster.nodes > 1) RETURN_IF_ERROR(CheckLink("inter_node", cluster.inter_node));
  RETURN_IF_ERROR(CheckRange("host_memory_bytes", cluster.host_memory_bytes, 0, 1e18));
  if (cluster.offload_bytes() > 0 || cluster.host.bytes_per_second != 0) {
    RETURN_IF_ERROR(CheckLink("host", cluster.host));
  }
  return absl::OkStatus();
}

absl::Status ValidateMesh(const Mesh& mesh, const Cluster& cluster, int meshes) {
  if (mesh.size() > kMaxMeshAxes) {
    return Invalid("mesh has ", mesh.size(), " axes, but the limit is ", kMaxMeshAxes);
  }
  double devices = meshes;  // A product of six ints can overflow any integer.
  for (int size : mesh) {
    if (size < 1) return Invalid("mesh has an axis of size ", size, ", but sizes must be positive");
    devices *= size;
  }
  if (devices == cluster.devices()) return absl::OkStatus();
  return Invalid("mesh ", absl::StrJoin(mesh, "x"), " has ", absl::StrFormat("%.0f", devices),
                 " devices, but the cluster has ", cluster.devices());
}

}  // namespace meshplan
