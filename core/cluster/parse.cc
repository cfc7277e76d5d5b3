#include "core/cluster/parse.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/cluster/parts.h"
#include "core/cluster/presets.h"
#include "core/cluster/validate.h"
#include "core/graph/validate.h"

namespace meshplan {
namespace {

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
  if (text.find('+') != text.npos) {
    RETURN_IF_ERROR(
        CheckLimit("cluster: the number of parts", std::ranges::count(text, '+') + 1, kMaxParts));
    std::vector<Cluster> kinds;
    for (const std::string_view each : absl::StrSplit(text, '+')) {
      ASSIGN_OR_RETURN(kinds.emplace_back(), ParseCluster(each));
    }
    return Joined(std::move(kinds));
  }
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

}  // namespace meshplan
