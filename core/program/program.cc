#include "core/program/program.h"

namespace meshplan {

std::vector<const ParameterGroup*> Program::GroupsByParameter() const {
  std::vector<const ParameterGroup*> found(parameters.size());
  for (const ParameterGroup& group : groups) {
    for (int member : group.parameters) found[member] = &group;
  }
  return found;
}

}  // namespace meshplan
