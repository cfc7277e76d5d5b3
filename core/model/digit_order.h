// Finds the order of the digits in each dimension that has a symbol.
//
// A graph only says that flattened tokens number rows * length. Whether the rows or the positions
// count fastest follows from the view that has made them, and decides what a device holds when the
// dimension is split unevenly. Each view says that a dimension begins with some of its digits, and
// every op that shares the dimension passes that on, forward and back.

#ifndef MESHPLAN_CORE_MODEL_DIGIT_ORDER_H_
#define MESHPLAN_CORE_MODEL_DIGIT_ORDER_H_

#include "core/model/model.h"

namespace meshplan {

// Puts the `sizes` of the model's values in order, and makes each factor of its rules one digit. A
// factor on which its tensors disagree stays whole. With `inputs_are_ordered`, those keep theirs.
void OrderDigits(Model& model, bool inputs_are_ordered);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_DIGIT_ORDER_H_
