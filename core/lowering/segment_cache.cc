#include "core/lowering/segment_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/graph/key.h"

namespace meshplan {
namespace {

// All that lowering reads about a searched value, and that its reader's strategy does not imply.
void AddChoices(const Model& model, const Layout& layout, ValueId value, NodeId last, Key& key) {
  const Placement placement = layout.PlacementOf(value, model);
  key.Add(absl::MakeConstSpan(&placement, 1)).Add(model.IsReadAfter(value, last));
  if (model.input(value) == nullptr) return;
  const Storage& storage = layout.storage.at(value);
  const bool is_fp8 = layout.gathered_in_fp8.contains(value);
  key.Add({storage.needs_group(), storage.on_host, is_fp8,
           is_fp8 && layout.MultipliesInFp8(value, model)});
}

}  // namespace

SegmentGraph SegmentCache::Lower(std::span<const NodeId> nodes) {
  Key key;
  std::vector<ValueId> values;
  absl::flat_hash_map<ValueId, int> places;
  const auto add = [&](ValueId value) {
    const auto [place, is_new] = places.try_emplace(value, values.size());
    key.Add(place->second);
    if (!is_new) return;
    values.push_back(value);
    if (model_.partition.searched[value]) AddChoices(model_, layout_, value, nodes.back(), key);
  };
  for (NodeId id : nodes) {
    key.Add(std::bit_cast<intptr_t>(layout_.strategies[id]));
    std::ranges::for_each(model_.graph.nodes[id].Operands(), add);
    std::ranges::for_each(model_.graph.nodes[id].outputs, add);
  }
  const auto [found, is_new] = entries_.try_emplace(key.bytes());
  Entry& first = found->second;
  if (is_new) {
    first = {LowerSegment(model_, layout_, nodes), {nodes.begin(), nodes.end()}, std::move(places)};
    return first.lowered;
  }

  SegmentGraph own = first.lowered;
  const auto rename = [&](ValueId& value) { value = values[first.places.at(value)]; };
  std::ranges::for_each(own.inputs, rename);
  std::ranges::for_each(own.outputs, rename);
  for (Demand& side : own.sides) rename(side.value);
  for (SegmentGraph::Origin& origin : own.origins)
    origin.node = nodes[std::ranges::lower_bound(first.nodes, origin.node) - first.nodes.begin()];
  return own;
}

}  // namespace meshplan
