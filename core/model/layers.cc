#include "core/model/layers.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace meshplan {
namespace {

// The numbered module that a segment lies in, such as "layers.3", or the first of those that it
// spans. Empty if there is none.
Path LayerOf(const Model& model, const Partition::Segment& segment) {
  const auto around = [](const Path& path) { return PathOf(LayerIn(absl::StrJoin(path, "."))); };
  Path layer = around(ModuleOf(model, segment));
  for (ValueId parameter : segment.parameters) {
    if (layer.empty() && model.type(parameter).rank() > 1)
      layer = around(NameIn(model, segment, parameter));
  }
  return layer;
}

}  // namespace

Path PathOf(std::string_view name) { return absl::StrSplit(name, '.', absl::SkipEmpty()); }

size_t CommonLength(const Path& a, const Path& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

Path NameIn(const Model& model, const Partition::Segment& segment, ValueId parameter) {
  const auto reader = std::ranges::lower_bound(model.readers[parameter], segment.nodes.front());
  const Path module = PathOf(model.graph.nodes[*reader].module_path);
  std::vector<Path> names = {PathOf(model.graph.value_names[parameter])};
  for (const std::string& alias : model.input(parameter)->aliases) names.push_back(PathOf(alias));
  return std::ranges::max(names, {}, [&](const Path& name) { return CommonLength(name, module); });
}

Path ModuleOf(const Model& model, const Partition::Segment& segment) {
  int rank = 0;
  for (ValueId parameter : segment.parameters) rank = std::max(rank, model.type(parameter).rank());
  std::optional<Path> module;
  for (ValueId parameter : segment.parameters) {
    if (model.type(parameter).rank() < std::min(rank, 2)) continue;
    const Path name = NameIn(model, segment, parameter);
    if (!module) module = Path(name.begin(), name.end() - (name.size() > 1));
    module->resize(CommonLength(*module, name));
  }
  return module.value_or(Path());
}

std::vector<int> LayerBorders(const Model& model) {
  const auto count = static_cast<int>(model.partition.segments.size());
  std::vector<int> borders;
  Path last;
  int end = 0;
  for (int index = 0; index < count; ++index) {
    const Path layer = LayerOf(model, model.partition.segments[index]);
    if (layer.empty()) continue;
    // What leads up to a stack's first layer goes with it, so that a stage can begin there.
    const int start = std::ranges::upper_bound(model.partition.stage_starts, index)[-1];
    if (layer != std::exchange(last, layer))
      borders.push_back(!borders.empty() && start >= end ? start : index);
    end = index + 1;
  }
  for (; last.empty() && end < count; ++end) borders.push_back(end);
  borders.push_back(end);
  return borders;
}

std::set<int> InsideLayers(const Model& model) {
  const std::vector<int> borders = LayerBorders(model);
  std::set<int> inside;
  for (int index = borders.front(); index < borders.back(); ++index) {
    if (!absl::c_binary_search(borders, index)) inside.insert(index);
  }
  return inside;
}

}  // namespace meshplan
