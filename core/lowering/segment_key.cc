#include "core/lowering/segment_key.h"

#include <algorithm>
#include <bit>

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

SegmentKey::SegmentKey(const Model& model, const Layout& layout, std::span<const NodeId> nodes) {
  const auto add = [&](ValueId value) {
    const auto [place, is_new] = places.try_emplace(value, values.size());
    key.Add(place->second);
    if (!is_new) return;
    values.push_back(value);
    if (model.partition.searched[value]) AddChoices(model, layout, value, nodes.back(), key);
  };
  for (NodeId id : nodes) {
    key.Add(std::bit_cast<intptr_t>(layout.strategies[id]));
    std::ranges::for_each(model.graph.nodes[id].Operands(), add);
    std::ranges::for_each(model.graph.nodes[id].outputs, add);
  }
}

}  // namespace meshplan
