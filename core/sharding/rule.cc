#include "core/sharding/rule.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/checked.h"
#include "core/base/status.h"
#include "core/base/tuning.h"

namespace meshplan {
namespace {

template <typename T>
const T* FindAs(const Node& node, std::string_view name) {
  const Argument* argument = node.Find(name);
  return argument ? std::get_if<T>(&argument->data) : nullptr;
}

// The labels of a tensor of this rank under one term of a pattern.
Labels TermLabels(std::string_view term, int rank) {
  constexpr int kFirstBroadcastLabel = 256;  // Beyond the letters.
  const std::vector<std::string_view> words = absl::StrSplit(term, ' ', absl::SkipEmpty());
  Labels labels;
  for (std::string_view word : words) {
    if (word != "...") {
      labels.push_back(word == "_" ? kWhole : word.front());
      continue;
    }
    for (int from_end = rank - static_cast<int>(words.size()); from_end >= 0; --from_end) {
      labels.push_back(kFirstBroadcastLabel + from_end);
    }
  }
  return labels;
}

}  // namespace

bool Call::Has(std::string_view name) const {
  return node.Find(name) && !FindAs<Argument::None>(node, name);
}

int64_t Call::Int(std::string_view name) const {
  const auto* value = FindAs<int64_t>(node, name);
  return value ? *value : 0;
}

bool Call::Bool(std::string_view name) const {
  const auto* value = FindAs<bool>(node, name);
  return value && *value;
}

double Call::Real(std::string_view name) const {
  const auto* value = FindAs<double>(node, name);
  return value ? *value : static_cast<double>(Int(name));
}

Value Call::Tensor(std::string_view name) const { return *FindAs<Value>(node, name); }

Shape Call::Ints(std::string_view name) const {
  Shape values;
  for (const Size& size : SizesIn(name)) values.push_back(size.bound());
  return values;
}

Sizes Call::SizesIn(std::string_view name) const {
  Sizes sizes;
  const auto add = [&](const Argument& arg) {
    const auto* value = std::get_if<int64_t>(&arg.data);
    if (value != nullptr) sizes.push_back(arg.size.varies() ? arg.size : *value);
  };
  if (const Argument* argument = node.Find(name)) add(*argument);
  if (const auto* list = FindAs<Argument::List>(node, name)) std::ranges::for_each(*list, add);
  return sizes;
}

int Call::Dim(std::string_view name) const {
  const int64_t dim = Int(name);
  return static_cast<int>(dim < 0 ? dim + std::max(rank(), 1) : dim);
}

Placement Parts::Placed(AxisPlacement::Kind kind, int dim) const {
  Placement placement(mesh.size());
  int64_t blocks = 1;
  for (int axis : axes) {
    placement[axis] = {kind, kind == AxisPlacement::kShard ? Split{dim, blocks} : Split()};
    blocks *= mesh[axis];
  }
  return placement;
}

void Rule::Lower(const Dimension& dimension, Emit function) {
  for (int factor : dimension) factors[factor].lowered = true;
  lower = function;
}

Rule::Dimension Rule::AddFactor(const Size& size, bool whole) {
  if (size == 1) return {};
  factors.push_back({size, whole || size.bound() == 0});
  return {static_cast<int>(factors.size()) - 1};
}

std::optional<Split> Rule::Locate(const Tensor& tensor, int factor) const {
  for (int dim = 0; dim < tensor.size(); ++dim) {
    int64_t blocks = 1;
    for (int candidate : tensor[dim]) {
      if (candidate == factor) return Split{dim, blocks};
      blocks *= factors[candidate].size.bound();
    }
  }
  return std::nullopt;
}

std::string Rule::ToString() const {
  absl::flat_hash_map<int, int> order;  // Letters go by first appearance.
  const auto factor = [&](std::string* out, int index) {
    const int letter = order.try_emplace(index, order.size()).first->second;
    out->push_back(static_cast<char>((factors[index].whole ? 'A' : 'a') + letter % 26));
  };
  const auto dimension = [&](std::string* out, const Dimension& dim) {
    const std::string letters = dim.empty() ? "1" : absl::StrJoin(dim, " ", factor);
    absl::StrAppend(out, dim.size() > 1 ? absl::StrCat("(", letters, ")") : letters);
  };
  const auto tensor = [&](std::string* out, const Tensor& dims) {
    absl::StrAppend(out, dims.empty() ? "()" : absl::StrJoin(dims, " ", dimension));
  };
  const std::string left = absl::StrJoin(operands, ", ", tensor);
  return absl::StrCat(left, " -> ", absl::StrJoin(outputs, ", ", tensor));
}

Rule WholeRule(const Call& call) {
  std::vector<Labels> labels;
  labels.reserve(call.operands.size() + call.outputs.size());
  for (const Sizes& shape : call.operands) labels.emplace_back(shape.size(), kWhole);
  for (const Sizes& shape : call.outputs) labels.emplace_back(shape.size(), kWhole);
  return *LabeledRule(call, labels);
}

std::optional<Rule> LabeledRule(const Call& call, const std::vector<Labels>& labels) {
  const size_t operands = call.operands.size();
  if (labels.size() != operands + call.outputs.size()) return std::nullopt;
  Rule rule;
  absl::flat_hash_map<int, Rule::Dimension> known;
  for (size_t t = 0; t < labels.size(); ++t) {
    const Sizes& shape = t < operands ? call.operands[t] : call.outputs[t - operands];
    if (labels[t].size() != shape.size()) return std::nullopt;
    Rule::Tensor& tensor = (t < operands ? rule.operands : rule.outputs).emplace_back();
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (labels[t][dim] == kWhole || shape[dim] == 1) {
        tensor.push_back(rule.AddFactor(shape[dim], /*whole=*/true));
        continue;
      }
      Rule::Dimension& factor = known[labels[t][dim]];
      if (factor.empty()) factor = rule.AddFactor(shape[dim]);
      Rule::Factor& known_factor = rule.factors[factor.front()];
      if (known_factor.size.bound() != shape[dim].bound()) return std::nullopt;
      // Two symbols that are always equal would still be dealt out in two ways.
      known_factor.whole |= known_factor.size != shape[dim];
      tensor.push_back(factor);
    }
  }
  return rule;
}

std::optional<Rule> Einsum(const Call& call, std::string_view pattern) {
  const std::pair<std::string_view, std::string_view> sides = absl::StrSplit(pattern, "->");
  std::vector<Labels> labels;
  for (auto [side, shapes] :
       {std::pair{sides.first, &call.operands}, std::pair{sides.second, &call.outputs}}) {
    const std::vector<std::string_view> terms = absl::StrSplit(side, ',');
    for (size_t t = 0; t < std::min(terms.size(), shapes->size()); ++t) {
      labels.push_back(TermLabels(terms[t], static_cast<int>((*shapes)[t].size())));
    }
  }
  return LabeledRule(call, labels);
}

absl::StatusOr<Rule> CheckedEinsum(const Call& call, std::string_view pattern) {
  const std::vector<std::string_view> sides = absl::StrSplit(pattern, "->");
  if (sides.size() != 2) return Invalid(R"(must have one "->", as in "... k, n k -> ... n")");
  for (std::string_view side : sides) {
    for (std::string_view word : absl::StrSplit(side, absl::ByAnyChar(" ,"), absl::SkipEmpty())) {
      if (word == "..." || word == "_" || (word.size() == 1 && absl::ascii_isalpha(word[0]))) {
        continue;
      }
      return Invalid("has ", Quoted(word), R"(, but a dimension is one letter, "_" or "...")");
    }
  }
  std::optional<Rule> rule = Einsum(call, pattern);
  if (!rule) {
    const auto shapes = [](const std::vector<Sizes>& all) {
      return absl::StrJoin(all, ", ", [](std::string* out, const Sizes& shape) {
        const auto bound = [](std::string* text, const Size& x) {
          absl::StrAppend(text, x.bound());
        };
        absl::StrAppend(out, "[", absl::StrJoin(shape, ", ", bound), "]");
      });
    };
    return Invalid("does not fit the shapes ", shapes(call.operands), " -> ", shapes(call.outputs));
  }
  // The operator learns of a split only from its operands.
  std::vector<bool> is_read(rule->factors.size());
  for (const Rule::Tensor& operand : rule->operands) {
    for (const Rule::Dimension& dimension : operand) {
      for (int factor : dimension) is_read[factor] = true;
    }
  }
  for (size_t i = 0; i < is_read.size(); ++i) rule->factors[i].whole |= !is_read[i];
  return *std::move(rule);
}

RuleMaker Einsum(std::string_view pattern) {
  return [pattern = std::string(pattern)](const Call& call) { return Einsum(call, pattern); };
}

int64_t Implementation::MostRows(int64_t rows) const {
  if (chunk_rows == 0) return rows;
  return std::max(chunk_rows, RoundUp(rows, 16 * kTuning.max_chunks) / kTuning.max_chunks);
}

}  // namespace meshplan
