// Actions are what a mesh does in a step, in order. A schedule writes them, and replay, the time
// model, the client and the report read them. None of these knows a schedule by name.
//
// The first of two meshes, with two micro-batches:
//
//     forward 0, exchange, forward 1, receive gradient 0, exchange, backward 0,
//     receive gradient 1, exchange, backward 1
//
// Each kind of action takes a stage's micro-batches in their order. Both ends of a transfer reach
// their exchanges without waiting for each other elsewhere, since NCCL has no buffer between them.

#ifndef MESHPLAN_CORE_PROGRAM_ACTIONS_H_
#define MESHPLAN_CORE_PROGRAM_ACTIONS_H_

#include <cstdint>
#include <vector>

namespace meshplan {

struct Action {
  enum Kind : uint8_t {
    // A pass of one micro-batch through a stage. If another mesh needs its result, that is queued.
    kForward,
    kBackward,
    // Makes room for what that pass reads from another mesh, and queues its receive.
    kReceiveInput,
    kReceiveGradient,
    // Starts all queued transfers together, and waits for them. It has no stage.
    kExchange,
  };

  Kind kind = kExchange;
  int stage = 0;
  int micro_batch = 0;
  bool is_last = false;  // Of the micro-batches.

  bool is_first() const { return micro_batch == 0; }
  bool is_pass() const { return kind == kForward || kind == kBackward; }
  bool is_backward() const { return kind == kBackward || kind == kReceiveGradient; }
};

using Actions = std::vector<Action>;

// Fills in the micro-batches, by counting the actions of each kind and stage.
Actions Numbered(Actions actions);

// The most forwards whose backward has not run yet.
int MostInFlight(const Actions& actions);

// The same step with fewer micro-batches, for readers whose results only repeat. It leaves out
// periods of the steady state until `micro_batches` remain, but keeps three. A list without a
// steady state stays whole.
//
//     F F B F B F B F B F B F B B     becomes     F F B F B F B B
Actions Shortened(Actions actions, int micro_batches = 0);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PROGRAM_ACTIONS_H_
