#include <variant>

#include "absl/algorithm/container.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

bool HasEqualRanks(const Call& call) {
  return absl::c_all_of(call.operands,
                        [&](const Shape& shape) { return shape.size() == call.rank(); });
}

// Elements move along one dimension, and all tensors have the same rank.
std::optional<Rule> AlongDim(const Call& call) {
  if (!HasEqualRanks(call)) return std::nullopt;
  return WholeAlong(call, call.Dim("dim"), call.Dim("dim") + 1);
}

std::optional<Rule> Gather(const Call& call) {
  // A smaller index reads a corner of the source, which is no broadcast.
  Shape source = call.operands.front(), index = call.operands.back();
  if (source.empty() || source.size() != index.size()) return std::nullopt;
  source[call.Dim("dim")] = index[call.Dim("dim")];
  return source == index ? AlongDim(call) : WholeRule(call);
}

std::optional<Rule> Stack(const Call& call) {
  const int64_t dim = call.Int("dim");
  std::vector<Labels> labels(call.operands.size() + 1, Iota(call.rank()));
  labels.back().insert(labels.back().begin() + (dim < 0 ? dim + call.rank() + 1 : dim), kWhole);
  return LabeledRule(call, labels);
}

std::optional<Rule> Pad(const Call& call) {
  const Shape pad = call.Ints("pad");  // Two entries for each dimension, from the last.
  Labels labels = Iota(call.rank());
  for (size_t i = 0; i < pad.size(); ++i) {
    if (pad[i] != 0) labels[labels.size() - 1 - i / 2] = kWhole;
  }
  return LabeledRule(call, {labels, labels});
}

// Integer indices for the leading dimensions, which are broadcast against each other.
std::optional<Rule> Index(const Call& call) {
  const auto* indices = std::get_if<Argument::List>(&call.node.Find("indices")->data);
  const int count = static_cast<int>(call.operands.size()) - 1;
  if (!indices || indices->size() != count) return std::nullopt;
  const int rest = call.rank() - count;
  const Labels output = Iota(static_cast<int>(call.outputs.front().size()));
  std::vector<Labels> labels = {Labels(count, kWhole)};
  labels.front().insert(labels.front().end(), output.end() - rest, output.end());
  for (int i = 1; i <= count; ++i) {
    labels.emplace_back(output.end() - rest - call.operands[i].size(), output.end() - rest);
  }
  labels.push_back(output);
  return LabeledRule(call, labels);
}

std::optional<Rule> Embedding(const Call& call) {
  if (call.Bool("scale_grad_by_freq")) return std::nullopt;  // It counts over the whole batch.
  return Einsum(call, "_ h, ... -> ... h");
}

}  // namespace

RuleTable IndexingRules() {
  return {
      {"aten.cat", AlongDim},
      {"aten.concat", AlongDim},
      {"aten.diff", AlongDim},
      {"aten.embedding", Embedding},
      {"aten.gather", Gather},
      {"aten.index", Index},
      {"aten.constant_pad_nd", Pad},
      {"aten.pad", Pad},
      {"aten.stack", Stack},
      {"aten.tril", Einsum("... _ _ -> ... _ _")},
      {"aten.triu", Einsum("... _ _ -> ... _ _")},
  };
}

}  // namespace meshplan
