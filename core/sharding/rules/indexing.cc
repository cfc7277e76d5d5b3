#include <algorithm>
#include <iterator>
#include <variant>

#include "absl/algorithm/container.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// A gather or a scatter. An index that is smaller than the others in another dimension than `dim`
// takes a corner of them, which is no broadcast.
std::optional<Rule> ByIndexTensor(const Call& call) {
  const bool is_aligned = absl::c_all_of(call.operands, [&](Sizes shape) {
    if (shape.empty() || shape.size() != call.rank()) return false;
    shape[call.Dim("dim")] = call.operands.front()[call.Dim("dim")];
    return shape == call.operands.front();
  });
  return is_aligned ? Along("dim")(call) : std::nullopt;
}

// Each device may add its part of the source, if the index covers all of that.
std::optional<Rule> ScatterAdd(const Call& call) {
  std::optional<Rule> rule = ByIndexTensor(call);
  if (!rule || call.operands[1] != call.operands[2]) return rule;
  const Labels target = WholeAt(call.rank(), call.Ints("dim")), source = Iota(call.rank());
  return WithAddend(LabeledRule(call, {target, source, source, target}), 0);
}

// A few equal blocks of rows split within each.
std::optional<Rule> Concatenate(const Call& call) {
  std::optional<Rule> rule = Along("dim")(call);
  const auto count = std::ssize(call.operands);
  if (!rule || call.Dim("dim") != 0 || count > kMaxBlocks ||
      absl::c_count(call.operands, call.operands.front()) < count) {
    return rule;
  }
  const Rule::Dimension block = rule->AddFactor(call.operands[0][0]);
  for (Rule::Tensor& operand : rule->operands) operand.front() = block;
  rule->outputs[0][0] = OfBlocks(*rule, count, block);
  return rule;
}

// The elements that a mask chooses from the leading dimensions stay with their rows.
std::optional<Rule> SelectByMask(const Call& call) {
  const Sizes& mask = call.operands[1];
  const Size& count = call.outputs[0][0];
  if (!count.varies() || count.digits().size() != 1 || count.bound() != Elements(mask).bound()) {
    return WholeRule(call);
  }
  Labels input = Iota(call.rank()), output = {kWhole};
  std::fill(input.begin() + 1, input.begin() + mask.size(), kWhole);
  output.insert(output.end(), input.begin() + mask.size(), input.end());
  std::optional<Rule> rule =
      LabeledRule(call, {input, Labels(input.begin(), input.begin() + mask.size()), output});
  if (!rule) return rule;
  rule->localize = [](Node& node, const Sizes& shape) {
    *node.Find("size") = Arg("size", shape[0]);
  };
  rule->selects = true;
  rule->outputs[0][0].clear();
  for (const Rule::Dimension& each : rule->operands[1]) {
    absl::c_copy(each, std::back_inserter(rule->outputs[0][0]));
  }
  return rule;
}

// A rank must know how many each row has, and in what order the rows' digits are.
std::optional<Rule> Count(const Call& call) {
  if (call.rank() != 1) return std::nullopt;
  Rule rule = WholeRule(call);
  rule.localize = [](Node& node, const Sizes& shape) {
    *node.Find("rows") = Arg("rows", shape[0]);
  };
  return rule;
}

std::optional<Rule> Stack(const Call& call) {
  const int64_t dim = call.Int("dim");
  std::vector<Labels> labels(call.operands.size() + 1, Iota(call.rank()));
  labels.back().insert(labels.back().begin() + (dim < 0 ? dim + call.rank() + 1 : dim), kWhole);
  return LabeledRule(call, labels);
}

std::optional<Rule> Pad(const Call& call) {
  const Sizes pad = call.SizesIn("pad");  // Two entries for each dimension, from the last.
  Labels labels = Iota(call.rank());
  for (size_t i = 0; i < pad.size(); ++i) {
    if (pad[i] != 0) labels[labels.size() - 1 - i / 2] = kWhole;
  }
  return LabeledRule(call, {labels, labels});
}

// The dimensions that grow stay whole.
std::optional<Rule> Repeat(const Call& call) {
  const Sizes &from = call.operands.front(), &to = call.outputs.front();
  Labels output(to.size(), kWhole);
  for (int i = 1; i <= from.size(); ++i) {
    if (from.end()[-i] == to.end()[-i]) output.end()[-i] = i;
  }
  return LabeledRule(call, {Labels(output.end() - from.size(), output.end()), output});
}

std::optional<Rule> RepeatEach(const Call& call) {
  const bool flattens = !call.Has("dim") && call.rank() > 1;
  if (call.operands.size() > 1 || call.node.overload == "Tensor" || flattens || call.rank() == 0)
    return std::nullopt;
  const int dim = call.Dim("dim");
  std::optional<Rule> rule = Along("dim")(call);
  if (!rule || call.outputs[0][dim].bound() == 0) return rule;
  SplitByGroups(*rule, {&rule->operands[0][dim], &rule->outputs[0][dim]}, call.operands[0][dim]);
  rule->localize = [](Node& node, const Sizes&) {
    *node.Find("output_size") = {Argument::None(), "output_size"};
  };
  return rule;
}

// The labels of `source[indices]`. The integer indices are broadcast against each other.
struct Indexed {
  Labels source, picked;
  std::vector<Labels> indices;

  Indexed(const Call& call, bool splits_indices) : source(Iota(call.rank())) {
    std::vector<int> dims;
    size_t rank = 0;
    const auto& list = std::get<Argument::List>(call.node.Find("indices")->data);
    for (int dim = 0; dim < list.size(); ++dim) {
      if (std::holds_alternative<Argument::None>(list[dim].data)) continue;
      dims.push_back(dim);
      source[dim] = kWhole;
      rank = std::max(rank, call.operands[dims.size()].size());
    }
    Labels common(rank, kWhole);
    if (splits_indices) absl::c_iota(common, call.rank());
    for (size_t i = 1; i <= dims.size(); ++i) {
      indices.emplace_back(common.end() - call.operands[i].size(), common.end());
    }
    // Their dimensions take the place of the indexed ones if those are adjacent, and else come
    // first.
    absl::c_copy_if(source, std::back_inserter(picked), [](int label) { return label != kWhole; });
    const bool are_adjacent = !dims.empty() && dims.back() - dims.front() + 1 == dims.size();
    picked.insert(picked.begin() + (are_adjacent ? dims.front() : 0), common.begin(), common.end());
  }

  std::vector<Labels> Before(std::initializer_list<Labels> rest) const {
    std::vector<Labels> labels = {source};
    labels.insert(labels.end(), indices.begin(), indices.end());
    labels.insert(labels.end(), rest);
    return labels;
  }
};

std::optional<Rule> Index(const Call& call) {
  const Indexed indexed(call, /*splits_indices=*/true);
  return LabeledRule(call, indexed.Before({indexed.picked}));
}

// A boolean mask of several dimensions indexes them all, which the ranks do not show.
std::optional<Rule> IndexPut(const Call& call) {
  const Indexed indexed(call, /*splits_indices=*/false);
  const auto rank = static_cast<int64_t>(call.operands.back().size());
  const auto is_vector = [](const Labels& index) { return index.size() <= 1; };
  if (!absl::c_all_of(indexed.indices, is_vector) || rank > indexed.picked.size())
    return std::nullopt;
  return LabeledRule(
      call, indexed.Before({{indexed.picked.end() - rank, indexed.picked.end()}, indexed.source}));
}

std::optional<Rule> IndexSelect(const Call& call) {
  const Labels source = WholeAt(call.rank(), call.Ints("dim"));
  return LabeledRule(call, {source, {call.Dim("dim")}, Iota(call.rank())});
}

// It changes the slices along `dim` that a vector lists, by a tensor of those slices or by a
// number.
std::optional<Rule> IndexUpdate(const Call& call) {
  std::vector<Labels> labels(call.operands.size() + 1, WholeAt(call.rank(), call.Ints("dim")));
  labels[1] = {kWhole};
  return LabeledRule(call, labels);
}

std::optional<Rule> SelectScatter(const Call& call) {
  const Labels target = WholeAt(call.rank(), call.Ints("dim"));
  Labels source = target;
  source.erase(source.begin() + call.Dim("dim"));
  return LabeledRule(call, {target, source, target});
}

// A device gives zeros for the rows of the others.
Value EmbedOwnRows(const Call& call, const Parts& parts, Emitter& e) {
  const OwnIndices own(call.Tensor("indices"), call.operands.front()[0].bound(), parts, e);
  Value rows = e.Op("embedding", {call.Tensor("weight"), own.local});
  if (const int64_t padding = call.Int("padding_idx"); padding >= 0) {  // It gets no gradient.
    const Value is_padding =
        e.Op("unsqueeze", {e.Op("eq.Scalar", {call.Tensor("indices"), padding}), -1});
    rows = e.Op("where.self", {is_padding, e.Op("detach", {rows}), rows});
  }
  return e.Op("masked_fill.Scalar", {rows, e.Op("unsqueeze", {own.foreign, -1}), 0});
}

std::optional<Rule> Embedding(const Call& call) {
  // It counts over the whole batch.
  if (call.Bool("scale_grad_by_freq")) {
    const Labels indices(call.operands[1].size(), kWhole);
    Labels rows = indices;
    rows.push_back(0);
    return LabeledRule(call, {{kWhole, 0}, indices, rows});
  }
  if (call.operands[0][0].varies()) return Einsum(call, "_ h, ... -> ... h");
  std::optional<Rule> rule = Einsum(call, "v h, ... -> ... h");
  if (rule) rule->Lower(rule->operands[0][0], EmbedOwnRows);
  return rule;
}

// Bags of any lengths lie in one vector, so only the columns split. All results but the first are
// for backward, and that of the largest elements' indices has columns too.
std::optional<Rule> EmbeddingBag(const Call& call) {
  std::optional<Rule> rule =
      Einsum(call, call.outputs.back().size() == 2 ? "_ h, _, _, _ -> _ h, _, _, _ h"
                                                   : "_ h, _, _, _ -> _ h, _, _, _");
  if (rule) rule->never_sums = true;
  return rule;
}

std::optional<Rule> IsIn(const Call& call) {
  if (call.operands.size() == 1) return call.outputs[0].empty() ? WholeRule(call) : Pointwise(call);
  const Labels elements = Iota(call.rank());
  return LabeledRule(call, {elements, Labels(call.operands[1].size(), kWhole), elements});
}

std::optional<Rule> DiagonalMatrices(const Call& call) {
  if (call.Int("dim1") != -2 || call.Int("dim2") != -1) return std::nullopt;
  return Einsum(call, "... _ -> ... _ _");
}

// One sorted row serves all values, or each row of values has its own.
std::optional<Rule> SearchSorted(const Call& call) {
  if (call.operands.size() != 2 || call.Has("sorter")) return std::nullopt;
  return Einsum(call, call.rank() == 1 ? "_, ... -> ..." : "... _, ... n -> ... n");
}

std::optional<Rule> Take(const Call& call) {
  const Labels index = Iota(static_cast<int>(call.outputs.front().size()));
  return LabeledRule(call, {Labels(call.rank(), kWhole), index, index});
}

}  // namespace

RuleTable IndexingRules() {
  return {
      {"aten.cat", Concatenate},
      {"aten.concat", Concatenate},
      {"aten.concatenate", Concatenate},
      {"aten.diff", Along("dim")},
      {"aten.slice_scatter", Along("dim")},
      {"aten.take_along_dim", Along("dim")},
      {"aten.flip", Along("dims")},
      {"aten.roll", Along("dims")},
      {"aten.rot90", Along("dims")},
      {"aten.gather", ByIndexTensor},
      {"aten.scatter", ByIndexTensor},
      {"aten.scatter_add", ScatterAdd},
      {"aten.scatter_reduce", ByIndexTensor},
      {"aten.index_add", IndexUpdate},
      {"aten.index_copy", IndexUpdate},
      {"aten.index_fill", IndexUpdate},
      {"aten.constant_pad_nd", Pad},
      {"aten.pad", Pad},
      {"aten.repeat", Repeat},
      {"aten.tile", Repeat},

      {"aten.bucketize", Einsum("..., _ -> ...")},
      {"aten.embedding", Embedding},
      {"aten.embedding_bag", EmbeddingBag},
      {"meshplan.embed_bags", Einsum("_ h, n _, n _ -> n h")},
      {"aten.index", Index},
      {"aten.index_put", IndexPut},
      {"aten.index_select", IndexSelect},
      {"aten.isin", IsIn},
      {"aten.diag_embed", DiagonalMatrices},
      {"aten.multinomial", Einsum("... _ -> ... _")},
      {"aten.searchsorted", SearchSorted},
      {"aten.nonzero_static", WholeRule},
      {"meshplan.select", SelectByMask},
      {kCountOp, Count},
      {"aten.one_hot", Einsum("... -> ... _")},
      {"aten.repeat_interleave", RepeatEach},
      {"aten.select_scatter", SelectScatter},
      {"aten.stack", Stack},
      {"aten.take", Take},
      {"aten.tril", Einsum("... _ _ -> ... _ _")},
      {"aten.triu", Einsum("... _ _ -> ... _ _")},
  };
}

}  // namespace meshplan
