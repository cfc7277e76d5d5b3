#include "core/planner/explain/blocks.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/model/layers.h"
#include "core/planner/space/keep_modes.h"
#include "core/sharding/attention/kernels.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

std::vector<ParameterLayout> Parameters(const Model& model, const Layout& layout,
                                        const Partition::Segment& segment, const Path& module) {
  std::vector<ParameterLayout> layouts;
  for (ValueId parameter : segment.parameters) {
    ParameterLayout layout_of{
        .sharding_spec = ShardingSpec(layout.shared.at(parameter), model.type(parameter).rank()),
        .storage = layout.storage.at(parameter)};
    auto alike = absl::c_find_if(layouts, [&](const ParameterLayout& other) {
      return other.sharding_spec == layout_of.sharding_spec && other.storage == layout_of.storage;
    });
    if (alike == layouts.end()) alike = layouts.insert(alike, std::move(layout_of));
    const Path name = NameIn(model, segment, parameter);
    const size_t outside =
        std::min(CommonLength(name, module), std::max<size_t>(name.size(), 1) - 1);
    alike->names.push_back(absl::StrJoin(name.begin() + outside, name.end(), "."));
  }
  return layouts;
}

// The program's segments that a segment of the model is cut into.
auto PiecesOf(const Partition::Segment& segment, const Program& program) {
  const auto first = [](const Segment& piece) { return piece.origins.front(); };
  return std::ranges::subrange(
      std::ranges::lower_bound(program.segments, segment.nodes.front(), {}, first),
      std::ranges::upper_bound(program.segments, segment.nodes.back(), {}, first));
}

// Those of a loop count once, and those of later rounds not at all.
void CountCollectives(const Graph& graph, std::map<std::pair<int, CollectiveKind>, int>& counts) {
  for (const Node& node : graph.nodes) {
    if (node.body && node.op != kLaterRoundsOp) CountCollectives(*node.body, counts);
    if (!node.collective) continue;
    for (CollectiveKind kind : {node.collective->forward, node.collective->backward}) {
      if (Communicates(kind)) ++counts[{node.collective->axes.front(), kind}];
    }
  }
}

std::vector<CollectiveCount> Collectives(const Partition::Segment& segment,
                                         const Program& program) {
  std::map<std::pair<int, CollectiveKind>, int> counts;
  for (const Segment& piece : PiecesOf(segment, program)) {
    CountCollectives(program.graphs[piece.graph], counts);
  }
  std::vector<CollectiveCount> collectives;
  collectives.reserve(counts.size());
  for (const auto& [key, count] : counts) collectives.push_back({key.second, key.first, count});
  return collectives;
}

// Those that have more than one chunk.
std::vector<ChunkedLossSummary> ChunkedLosses(const Model& model, const Layout& layout,
                                              const Partition::Segment& segment) {
  std::vector<ChunkedLossSummary> losses;
  for (NodeId id : segment.nodes) {
    const Strategy& strategy = *layout.strategies[id];
    if (!strategy.implementation || model.graph.nodes[id].op != kLinearCrossEntropyOp) continue;
    const auto leading = [&](int i) {  // The input's rows, and the weight's classes.
      const ValueId operand = model.graph.nodes[id].Operands()[i];
      const TensorType type = LocalType(model.type(operand), strategy.operands[i], layout.mesh);
      return type.elements() / std::max<int64_t>(type.shape.back(), 1);
    };
    const int64_t rows = strategy.implementation->MostRows(leading(0));
    if (rows >= leading(0)) continue;
    losses.push_back({rows, strategy.implementation->recomputes,
                      leading(0) * leading(1) * DType::kFloat32.bytes()});
  }
  return losses;
}

void DescribeRegions(const Model& model, const Partition::Segment& segment, const Path& module,
                     const std::vector<Region>& regions, const std::vector<int>& reruns,
                     Block& block) {
  for (const Region& region : regions) {
    if (region.end <= segment.nodes.front() || region.begin > segment.nodes.back()) continue;
    if (region.recompute) block.keep = ModeOf(model, segment, reruns);
    block.offloads |= region.offload;
  }
  for (NodeId id : segment.nodes) {
    block.reruns = std::max(block.reruns, reruns[id]);
    if (reruns[id] == 0 || !model.trace.nodes[id].forward.is_costly()) continue;
    const Node& node = model.graph.nodes[id];
    const Path path = PathOf(node.module_path);
    const std::string name =
        absl::StrJoin(path.begin() + CommonLength(path, module), path.end(), ".");
    block.recomputed.push_back(name.empty() ? node.op.substr(node.op.find('.') + 1) : name);
  }
}

// "3" for one number, and "{0-2,5}" for more.
std::string Ranges(const std::vector<int>& numbers) {
  if (numbers.size() == 1) return absl::StrCat(numbers.front());
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    ranges.push_back(first == last ? absl::StrCat(numbers[first])
                                   : absl::StrCat(numbers[first], "-", numbers[last]));
  }
  return absl::StrCat("{", absl::StrJoin(ranges, ","), "}");
}

// A block before its name is made.
struct Fold {
  Block block;
  Path module;              // With an empty part in place of the layer's number.
  std::vector<int> layers;  // Those numbers.
};

Fold FoldOf(Block block, Path module) {
  Fold fold{std::move(block), std::move(module)};
  for (auto part = fold.module.rbegin(); part != fold.module.rend() && fold.layers.empty();
       ++part) {
    if (int layer = 0; absl::SimpleAtoi(*part, &layer) && layer >= 0) {
      fold.layers = {layer};
      part->clear();
    }
  }
  return fold;
}

}  // namespace

std::vector<Block> Blocks(const Model& model, const Layout& layout, const Pins& pins,
                          const Program& program) {
  std::vector<Fold> folds;
  const std::vector<int> reruns = Reruns(model, layout.checkpoints);
  for (size_t i = 0; i < model.partition.segments.size(); ++i) {
    const Partition::Segment& segment = model.partition.segments[i];
    const Path module = ModuleOf(model, segment);
    Block block{.parameters = Parameters(model, layout, segment, module),
                .collectives = Collectives(segment, program),
                .chunked_losses = ChunkedLosses(model, layout, segment)};
    for (NodeId id : segment.nodes) {
      const std::optional<Implementation>& chosen = layout.strategies[id]->implementation;
      block.fp8_products += chosen == kInFp8;
      if (model.graph.nodes[id].op == kMaskedAttentionOp) block.attention_kernel = kFlexKernel;
      if (chosen && !chosen->kernel.empty()) block.attention_kernel = chosen->kernel;
      if (chosen && model.graph.nodes[id].op == kTiledOp) block.tile_rows = chosen->chunk_rows;
    }
    DescribeRegions(model, segment, module, layout.checkpoints.regions, reruns, block);
    block.keep = pins.keep[i].value_or(block.keep);
    if (const auto& input = segment.input) {
      block.input_spec = ShardingSpec(layout.shared.at(*input), model.type(*input).rank());
    }
    Fold fold = FoldOf(std::move(block), module);
    const auto alike = absl::c_find_if(folds, [&](const Fold& other) {
      return !fold.layers.empty() && other.module == fold.module && other.block == fold.block;
    });
    if (alike == folds.end()) {
      folds.push_back(std::move(fold));
    } else {
      alike->layers.push_back(fold.layers.front());
    }
  }
  std::vector<Block> blocks;
  for (auto& [block, module, layers] : folds) {
    if (!layers.empty()) {
      block.count = static_cast<int>(layers.size());
      *absl::c_find(module, "") = Ranges(layers);
    }
    block.name = module.empty() ? "(model)" : absl::StrJoin(module, ".");
    blocks.push_back(std::move(block));
  }
  return blocks;
}

std::vector<std::string> SegmentModules(const Model& model, const Program& program) {
  const auto module_at = [&](NodeId id) {
    const auto last = [](const Partition::Segment& segment) { return segment.nodes.back(); };
    return ModuleOf(model, *std::ranges::lower_bound(model.partition.segments, id, {}, last));
  };
  std::vector<std::string> modules;
  for (const Segment& segment : program.segments) {
    Path module = module_at(segment.origins.front());
    module.resize(CommonLength(module, module_at(segment.origins.back())));
    modules.push_back(absl::StrJoin(module, "."));
  }
  return modules;
}

}  // namespace meshplan
