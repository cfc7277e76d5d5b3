#include "core/planner/constraints/row_shares.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

struct EqualPositions {
  int count = 0;
  double speed = 0;
  int64_t units = 0;  // Of rows, for each.
};

// A pipeline's cuts even out its meshes, so a position counts by its speed beside the fastest of
// its own mesh, in the mesh where that is least.
std::vector<EqualPositions> BySpeed(absl::Span<const Stretch> stretches,
                                    absl::Span<const double> speeds) {
  std::map<int, double> fastest, from;  // By mesh, and by the position at which a speed begins.
  for (const Stretch& stretch : stretches) {
    fastest[stretch.mesh] = std::max(fastest[stretch.mesh], speeds[stretch.part]);
    from[stretch.begin] = from[stretch.end] = 1;
  }
  for (const auto& [part, mesh, begin, end] : stretches) {
    for (auto at = from.find(begin); at->first < end; ++at) {
      at->second = std::min(at->second, speeds[part] / fastest[mesh]);
    }
  }
  std::vector<EqualPositions> runs;
  for (auto at = from.begin(), next = std::next(at); next != from.end(); at = next++) {
    if (runs.empty() || runs.back().speed != at->second) runs.push_back({.speed = at->second});
    runs.back().count += next->first - at->first;
  }
  return runs;
}

}  // namespace

bool HasFreeRows(const Graph& graph) {
  const Size rows = RowCount(graph);
  const Digits digits = rows.digits();
  if (!rows.varies() || digits.size() > 1 || graph.symbols[digits[0].symbol].op != Symbol::kFree)
    return false;
  for (const Input& input : graph.inputs) {
    for (size_t dim = 0; dim < input.type.sizes.size(); ++dim) {
      const Size& size = input.type.sizes[dim];
      if (dim == 0 ? size.varies() && size != rows : rows.Divides(size)) return false;
    }
  }
  return !graph.evaluation || graph.evaluation->nodes.empty() || HasFreeRows(*graph.evaluation);
}

RowShares ShareRows(int64_t rows, const Mesh& mesh, absl::Span<const Stretch> stretches,
                    absl::Span<const double> speeds) {
  // With enough rows, the other axes can split a position's evenly too.
  const int64_t inner = DevicesOf(mesh) / mesh.front();
  const int64_t unit = rows >= 2 * DevicesOf(mesh) ? inner : 1, units = (rows + unit - 1) / unit;
  std::vector<EqualPositions> runs = BySpeed(stretches, speeds);
  double capacity = 0;
  for (const EqualPositions& run : runs) capacity += run.count * run.speed;
  int64_t dealt = 0;
  for (EqualPositions& run : runs) {
    run.units = static_cast<int64_t>(units * run.speed / capacity);
    dealt += run.count * run.units;
  }
  while (dealt < units) {
    EqualPositions& soonest = *std::ranges::min_element(
        runs, {}, [](const EqualPositions& run) { return (run.units + 1) / run.speed; });
    ++soonest.units;
    dealt += soonest.count;
  }
  RowShares shares;
  for (const EqualPositions& run : runs) {
    if (shares.empty() || shares.back().rows != run.units * unit)
      shares.push_back({.rows = run.units * unit});
    shares.back().positions += run.count;
  }
  return shares.size() > 1 ? shares : RowShares();
}

void KeepOwnRows(const Model& model, const Rows& rows, NodeId id,
                 std::vector<Strategy>& strategies) {
  const Node& node = model.graph.nodes[id];
  if (!model.reads_batch[node.outputs.front()]) return;
  const std::vector<ValueId> operands = node.Operands();
  const auto has_own_rows = [&](const Strategy& strategy) {
    int by_rows = 0, otherwise = 0;
    const auto note = [&](ValueId value, const AxisPlacement& placement) {
      if (!model.partition.searched[value] || placement.kind != AxisPlacement::kShard) return;
      ++(absl::c_linear_search(rows.of_value[value], placement.split) ? by_rows : otherwise);
    };
    for (size_t i = 0; i < operands.size(); ++i) note(operands[i], strategy.operands[i][0]);
    for (size_t i = 0; i < node.outputs.size(); ++i) note(node.outputs[i], strategy.outputs[i][0]);
    return by_rows > 0 && otherwise == 0;
  };
  if (model.trace.nodes[id].forward.is_costly() || absl::c_any_of(strategies, has_own_rows))
    std::erase_if(strategies, std::not_fn(has_own_rows));
}

}  // namespace meshplan
