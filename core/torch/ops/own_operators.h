// The operators that meshplan adds to ATen's. docs/sharding.md says what they are for.

#ifndef MESHPLAN_CORE_TORCH_OPS_OWN_OPERATORS_H_
#define MESHPLAN_CORE_TORCH_OPS_OWN_OPERATORS_H_

namespace meshplan {

// Adds the operators of the namespace `meshplan` to LibTorch, once. They are made of ATen's.
void RegisterOwnOperators();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_OWN_OPERATORS_H_
