// Lowering turns the search's choices into a program. It chooses nothing itself, so equal layouts
// give equal programs.

#ifndef MESHPLAN_CORE_LOWERING_LOWERING_H_
#define MESHPLAN_CORE_LOWERING_LOWERING_H_

#include "core/lowering/layout.h"
#include "core/model/model.h"
#include "core/program/program.h"

namespace meshplan {

// The program's segments are the model's, joined, and cut wherever a region begins or ends.
Program Lower(const Model& model, const Layout& layout);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_LOWERING_H_
