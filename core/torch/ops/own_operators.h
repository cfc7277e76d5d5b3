// The operators that meshplan adds to ATen's. Each is defined once, in the client's
// _operators/definitions.py or recurrences.py, whose text is compiled here to a graph.

#ifndef MESHPLAN_CORE_TORCH_OPS_OWN_OPERATORS_H_
#define MESHPLAN_CORE_TORCH_OPS_OWN_OPERATORS_H_

namespace meshplan {

// Adds the operators of the namespace `meshplan` to LibTorch, once. They are made of ATen's.
void RegisterOwnOperators();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_OWN_OPERATORS_H_
