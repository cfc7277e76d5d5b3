// Finds the modules and the numbered layers that a model's segments lie in, from the names of their
// parameters.

#ifndef MESHPLAN_CORE_MODEL_LAYERS_H_
#define MESHPLAN_CORE_MODEL_LAYERS_H_

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/model/model.h"

namespace meshplan {

// The parts of a dotted name: "layers.3.mlp" is {"layers", "3", "mlp"}.
using Path = std::vector<std::string>;
Path PathOf(std::string_view name);

// How many leading parts they share.
size_t CommonLength(const Path& a, const Path& b);

// The name under which the segment's own nodes know a parameter. A tied one has several.
Path NameIn(const Model& model, const Partition::Segment& segment, ValueId parameter);

// The innermost module around the segment's weights, which are its parameters of the highest rank.
Path ModuleOf(const Model& model, const Partition::Segment& segment);

// The segments at which the model's layers begin, such as "layers.3", and then the one after the
// last layer. In a model without numbered modules, each segment is a layer.
std::vector<int> LayerBorders(const Model& model);

// The segments that are in a layer, and not its first.
std::set<int> InsideLayers(const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_LAYERS_H_
