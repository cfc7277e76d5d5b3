#include <algorithm>
#include <numeric>
#include <string>
#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

std::optional<Rule> Linear(const Call& call) {
  std::optional<Rule> rule = WithAddend(Einsum(call, "... k, n k, n -> ... n"), 2);
  if (!rule || call.node.fp8 == Node::Fp8::kImpossible) return rule;
  if (call.dtype != DType::kBFloat16 || call.rank() < 2) return rule;
  if (call.node.fp8 == Node::Fp8::kAsked) {
    rule->implementations.emplace_back(kInFp8);
  } else {
    rule->unasked.push_back(kInFp8);
  }
  return rule;
}

std::optional<Rule> Bilinear(const Call& call) {
  return WithAddend(Einsum(call, "... i, ... j, n i j, n -> ... n"), 3);
}

// A product that is added to a first operand, which is broadcast to the result.
RuleMaker AddedProduct(std::string_view factors, std::string_view result) {
  return [=](const Call& call) {
    const std::string_view added = result.substr(result.size() - std::max(2 * call.rank() - 1, 0));
    return WithAddend(Einsum(call, absl::StrCat(added, ",", factors, "->", result)), 0);
  };
}

std::optional<Rule> Matmul(const Call& call) {
  if (call.operands.back().size() == 1) return Einsum(call, "... k, k -> ...");
  if (call.rank() == 1) return Einsum(call, "k, ... k n -> ... n");
  return Einsum(call, "... m k, ... k n -> ... m n");
}

// A letter that one operand has twice takes a diagonal, and stays whole.
std::optional<Rule> Equation(const Call& call) {
  std::string equation =
      absl::StrReplaceAll(std::get<std::string>(call.node.Find("equation")->data),
                          {{" ", ""}, {"...", "."}, {"->", ">"}});
  // Without an arrow, the result has the letters that occur once.
  if (equation.find('>') == std::string::npos) {
    std::string result;
    for (const char letter : equation) {
      if (absl::ascii_isalpha(letter) && std::ranges::count(equation, letter) == 1)
        result += letter;
    }
    std::ranges::sort(result);
    absl::StrAppend(&equation, ">.", result);
  }
  for (const std::string& term :
       std::vector<std::string>(absl::StrSplit(equation, absl::ByAnyChar(",>")))) {
    for (const char letter : term) {
      if (std::ranges::count(term, letter) > 1) std::ranges::replace(equation, letter, '_');
    }
  }
  std::string pattern;
  for (const char letter : equation) absl::StrAppend(&pattern, std::string(1, letter), " ");
  return Einsum(call, absl::StrReplaceAll(pattern, {{".", "..."}, {">", "->"}}));
}

// Tokens split, and so does each expert's matrix. Every device has a part of every expert.
std::optional<Rule> RoutedLinear(const Call& call) {
  return Einsum(call, absl::StrCat(call.rank() == 2 ? "t i" : "t _ i", ", _ i o, t _, t _ -> ",
                                   call.Has("gates") ? "t o" : "t _ o"));
}

std::optional<Rule> SolveTriangular(const Call& call) {
  return Einsum(call,
                call.Bool("left") ? "... _ _, ... _ n -> ... _ n" : "... _ _, ... n _ -> ... n _");
}

// With fewer dimensions, the sizes decide whether the second operand has vectors or a matrix.
std::optional<Rule> Solve(const Call& call) {
  return call.operands[1].size() == call.rank() ? SolveTriangular(call) : std::nullopt;
}

// It sums over `dims_self` of the first operand and `dims_other` of the second, in pairs.
std::optional<Rule> TensorDot(const Call& call) {
  std::vector<Labels> labels = {Iota(call.rank()), Labels(call.operands[1].size()), {}};
  std::iota(labels[1].begin(), labels[1].end(), call.rank());
  const Shape first = call.Ints("dims_self"), second = call.Ints("dims_other");
  const auto at = [&](int operand, int64_t dim) -> int& {
    return labels[operand][(dim + labels[operand].size()) % labels[operand].size()];
  };
  for (size_t i = 0; i < first.size(); ++i) at(1, second[i]) = at(0, first[i]);
  for (int operand : {0, 1}) {
    for (int label : labels[operand]) {
      if (std::ranges::count(labels[1 - operand], label) == 0) labels[2].push_back(label);
    }
  }
  return LabeledRule(call, labels);
}

// A stack of recurrent layers, whose sequences are independent. Only its weights have no batch.
std::optional<Rule> Recurrent(const Call& call) {
  if (call.rank() != 3) return std::nullopt;
  std::vector<Labels> labels;
  for (const auto* shapes : {&call.operands, &call.outputs}) {
    for (const Sizes& shape : *shapes) {
      Labels& tensor = labels.emplace_back(shape.size(), kWhole);
      const bool is_sequence = &shape == &shapes->front();
      if (shape.size() == 3) tensor[is_sequence && call.Bool("batch_first") ? 0 : 1] = 0;
    }
  }
  return LabeledRule(call, labels);
}

}  // namespace

RuleTable MatmulRules() {
  const RuleMaker square = Einsum("... _ _ -> ... _ _");
  const RuleMaker cell = Einsum("n _, n _, _ _, _ _, _, _ -> n _");
  return {
      {"aten.addmm", AddedProduct("m k, k n", "m n")},
      {"aten.addmv", AddedProduct("m k, k", "m")},
      {"aten.baddbmm", AddedProduct("b m k, b k n", "b m n")},
      {"aten.bilinear", Bilinear},
      {"aten.bmm", Einsum("b m k, b k n -> b m n")},
      {"aten.cdist", Einsum("... m _, ... n _ -> ... m n")},
      {"aten.dot", Einsum("k, k ->")},
      {"aten.vdot", Einsum("k, k ->")},
      {"aten.einsum", Equation},
      {"aten.linear", Linear},
      {"aten.matmul", Matmul},
      {"aten.mm", Einsum("m k, k n -> m n")},
      {"aten.mv", Einsum("m k, k -> m")},
      {"aten.outer", Einsum("m, n -> m n")},
      {"aten.tensordot", TensorDot},
      {"meshplan.routed_linear", RoutedLinear},
      {kRoutedExpertsOp, RoutedExpertsRule},
      {kTiledOp, TiledRule},

      {"aten.inverse", square},
      {"aten.linalg_cholesky", square},
      {"aten.linalg_inv", square},
      {"aten.linalg_matrix_exp", square},
      {"aten.linalg_matrix_power", square},
      {"aten.matrix_exp", square},
      {"aten.matrix_power", square},
      {"aten.det", Einsum("... _ _ -> ...")},
      {"aten.linalg_det", Einsum("... _ _ -> ...")},
      {"aten.logdet", Einsum("... _ _ -> ...")},
      {"aten.linalg_slogdet", Einsum("... _ _ -> ..., ...")},
      {"aten.linalg_eigvalsh", Einsum("... _ _ -> ... _")},
      {"aten.linalg_svdvals", Einsum("... _ _ -> ... _")},
      {"aten.linalg_solve", Solve},
      {"aten.linalg_solve_triangular", SolveTriangular},

      {"aten.gru", Recurrent},
      {"aten.lstm", Recurrent},
      {"aten.rnn_relu", Recurrent},
      {"aten.rnn_tanh", Recurrent},
      {"aten.gru_cell", cell},
      {"aten.lstm_cell", Einsum("n _, n _, n _, _ _, _ _, _, _ -> n _, n _")},
      {"aten.rnn_relu_cell", cell},
      {"aten.rnn_tanh_cell", cell},
  };
}

}  // namespace meshplan
