// A body that takes each row by itself. Its rows split, and the search may have it take only some
// at a time.

#include <vector>

#include "core/base/tuning.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

Value RunInTiles(const Call& call, const Parts& /*parts*/, Emitter& e) {
  const int64_t size = call.implementation.MostRows(call.operands.front().front().bound());
  const Value result = e.Op("meshplan::tiled", {call.node.args[0], call.node.args[1], size},
                            static_cast<int>(call.node.outputs.size()));
  e.last().body = call.node.body;
  return result;
}

}  // namespace

std::optional<Rule> TiledRule(const Call& call) {
  const size_t with_rows = std::get<Argument::List>(call.node.args[0].data).size();
  std::vector<Labels> labels;
  for (const auto* shapes : {&call.operands, &call.outputs}) {
    for (const Sizes& shape : *shapes) {
      const bool has_rows = labels.size() < with_rows || shapes == &call.outputs;
      Labels& tensor = labels.emplace_back(shape.size(), kWhole);
      if (has_rows) tensor.front() = 0;
    }
  }
  std::optional<Rule> rule = LabeledRule(call, labels);
  if (!rule) return rule;
  for (const int64_t rows : kTuning.chunk_rows) {
    rule->implementations.emplace_back(
        Implementation{.name = "tiles", .emit = RunInTiles, .chunk_rows = rows});
  }
  return rule;
}

}  // namespace meshplan
