// A layer of routed experts as one node, however the model spells it. Only then can a token travel
// to its expert once, and come back once.
//
// The node's body sorts the tokens only once. It applies the gates before the last product, where
// the rows are smaller to save than the result.

#ifndef MESHPLAN_CORE_MODEL_FUSION_EXPERT_LAYER_H_
#define MESHPLAN_CORE_MODEL_FUSION_EXPERT_LAYER_H_

#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/model/fusion/dataflow.h"
#include "core/sharding/emitter.h"

namespace meshplan {

// The nodes between an expert's products. They are pointwise, on all of a first product's result,
// on two parts of it, or on the results of two products. None of them states a size.
struct Activation {
  // Goes back from `result` to the values that `is_product` accepts.
  static std::optional<Activation> Find(ValueId result, const Dataflow& flow, bool no_grad,
                                        absl::FunctionRef<bool(ValueId)> is_product);

  std::vector<ValueId> products;  // One or two, with a row for each choice of each token.
  std::set<const Node*> nodes;    // In the graph's order.
  ValueId result = 0;
  std::string_view gating;  // How it pairs up columns, if it does: "halves", "pairs" or "apart".
};

struct ExpertLayer {
  Value input{};              // (tokens, width)
  Value experts{}, gates{};   // (tokens, choices)
  bool gates_input = false;   // They scale what an expert gets, and not what it gives.
  std::vector<Value> firsts;  // (experts, width, inner), for each of the activation's products.
  Activation activation;
  Value second{};  // (experts, inner, width)
  std::optional<Value> first_bias, second_bias;
  bool gates_bias = true;  // The gates scale the second bias too.

  // The result is (tokens, width), in this dtype.
  Value Emit(DType dtype, const Dataflow& flow, Emitter& e) const;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_EXPERT_LAYER_H_
