// A solution for a chain: the order of its forwards and backwards, in the notation of the Rotor
// paper.

#ifndef MESHPLAN_CORE_RECOMPUTE_SEQUENCE_H_
#define MESHPLAN_CORE_RECOMPUTE_SEQUENCE_H_

#include <string>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "core/program/region.h"
#include "core/recompute/chain.h"

namespace meshplan {

// One thing that a training step does with a chain.
struct Operation {
  enum Kind {
    kForward,            // F_i, or F_i->j for stages i to j. Each drops its input.
    kForwardEnable,      // Fe_i keeps everything for backward.
    kForwardNoGrad,      // Fn_i keeps nothing, and drops its input.
    kForwardCheckpoint,  // CF_i keeps only its input.
    kLoss,               // L
    kBackward,           // B_i
    kWriteMemory,        // WM_i writes the input of stage i to memory,
    kReadMemory,         // RM_i reads it,
    kDiscardMemory,      // and DM_i discards it.
  };

  Kind kind = kLoss;
  int stage = 0;
  int last = stage;  // Only kForward spans several stages.

  // Without a chain, each forward and backward of a stage costs 1. The loss and memory are free.
  double Cost(const Chain* chain = nullptr) const;
  std::string ToString() const;
};

// Operations and nested sequences, in the order in which they run.
struct Sequence {
  std::vector<std::variant<Operation, Sequence>> items;

  std::vector<Operation> Flattened() const;
  Sequence Shifted(int offset) const;
  double Cost(const Chain* chain = nullptr) const;
  std::string ToString() const;  // Flat, with spaces.
};

// These two say the same in other words. Stages i to j - 1 are a region if they run as
// CF_i Fn_i+1 ... Fn_j-1 first, and again when backward reaches them:
//
//     CF_0 Fn_1 Fe_2 L B_2 CF_0 Fe_1 B_1 Fe_0 B_0        [0, 2) and, inside it, [0, 1)
//
// A sequence has such regions if it keeps each checkpoint until that stage's backward.
std::vector<Region> RegionsOf(const Sequence& sequence);

// It leaves out regions that only offload, and writes several Fn in a row as one F_i->j.
Sequence SequenceOf(absl::Span<const Region> regions, int stages);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_SEQUENCE_H_
