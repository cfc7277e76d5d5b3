#ifndef MESHPLAN_TESTS_CORE_PLANNER_RESIDUAL_H_
#define MESHPLAN_TESTS_CORE_PLANNER_RESIDUAL_H_

#include <string>
#include <utility>

#include "tests/core/sketch.h"

namespace meshplan {

// Residual layers named "layers.N", with parameters "up.weight" and "down.weight".
inline Graph Residual(int layers, int64_t rows = 1024, int64_t width = 96) {
  Sketch s;
  const auto weight = [&](const std::string& name, Shape shape) {
    const Value value = s.Weight(std::move(shape));
    s.graph.value_names[value.id] = name + ".weight";
    return value;
  };
  Value x = s.Op("linear", {s.Data({rows, 8}), weight("stem", {width, 8})});
  for (int layer = 0; layer < layers; ++layer) {
    const std::string module = absl::StrCat("layers.", layer);
    const Value h = s.Op("gelu", {s.Op("linear", {x, weight(module + ".up", {4 * width, width})})});
    x = s.Op("add.Tensor", {x, s.Op("linear", {h, weight(module + ".down", {width, 4 * width})})});
    s.last().module_path = module;
  }
  s.Op("mean", {s.Op("linear", {x, weight("head", {8, width})})});
  return s.graph;
}

}  // namespace meshplan

#endif  // MESHPLAN_TESTS_CORE_PLANNER_RESIDUAL_H_
