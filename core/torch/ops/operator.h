// Calls a node's operator through LibTorch's dispatcher.

#ifndef MESHPLAN_CORE_TORCH_OPS_OPERATOR_H_
#define MESHPLAN_CORE_TORCH_OPS_OPERATOR_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/graph/graph.h"
#include "core/torch/ops/torch_types.h"

namespace c10 {
class OperatorHandle;
}

namespace meshplan {

// A node's operator in LibTorch's dispatcher, with the node's arguments matched to its schema.
//
// Graphs are untrusted, so only ATen operators that compute tensors without reading files or
// needing values are allowed. Assertions are allowed too, and do nothing. A custom node may have
// any other operator, since that is never called.
class Operator {
 public:
  static absl::StatusOr<Operator> Bind(const Node& node);

  // As NodeTrace::args.
  const std::vector<Argument>& args() const { return args_; }
  bool is_pointwise() const;
  std::vector<ValueId> WrittenOperands() const;

  // The tensors that it returns, with lists flattened. `values` is indexed by ValueId. It throws
  // what LibTorch throws.
  Tensors Call(absl::Span<const at::Tensor> values, at::Device device) const;

 private:
  Operator() = default;

  static absl::StatusOr<Operator> BindBuiltIn(const Node& node);

  // Null for an operator that is not built in. A pointer, to keep its header out of this.
  std::shared_ptr<const c10::OperatorHandle> handle_;
  std::vector<Argument> args_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_OPERATOR_H_
