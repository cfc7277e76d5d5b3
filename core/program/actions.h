// Actions are what a mesh does in a step, in order. A schedule writes them, and replay, the time
// model, the client and the report read them. None of these knows a schedule by name.
//
// The first of two meshes, with two micro-batches:
//
//     forward 0, exchange, forward 1, receive gradient 0, wait, exchange, wait, backward 0,
//     receive gradient 1, exchange, wait, backward 1
//
// Each kind of action takes a stage's micro-batches in their order. Both ends of a transfer reach
// their exchanges without waiting for each other elsewhere, since NCCL has no buffer between them.

#ifndef MESHPLAN_CORE_PROGRAM_ACTIONS_H_
#define MESHPLAN_CORE_PROGRAM_ACTIONS_H_

#include <cstdint>
#include <optional>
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
    // Starts all queued transfers together. It has no stage.
    kExchange,
    // Waits for the last exchange, and frees what that has sent. It comes before the next exchange.
    kWait,
    // A pass that computes the gradients which that micro-batch's backward has deferred.
    kBackwardWeights,
    // A stage's first gather and its last reduction of a step, taken out of its passes.
    kGather,
    kReduce,
  };

  Kind kind = kExchange;
  int stage = 0;
  int micro_batch = 0;
  bool is_last = false;  // Of the micro-batches.
  // It is where the stage gathers the parameters that stay for the step, or reduces the gradients
  // that have waited: kGather or else its first forward, and kReduce or else its last backward.
  bool gathers = false, reduces = false;

  bool is_first() const { return micro_batch == 0; }
  bool is_pass() const { return kind == kForward || kind == kBackward || kind == kBackwardWeights; }
  bool is_receive() const { return kind == kReceiveInput || kind == kReceiveGradient; }
  bool is_backward() const {
    return kind == kBackward || kind == kReceiveGradient || kind == kBackwardWeights;
  }
  // The stage that it sends to or receives from, in a pipeline of so many.
  std::optional<int> peer(int stages) const;
};

using Actions = std::vector<Action>;

// The mesh that runs a stage. Stages go through the meshes in rounds. If the pipeline folds, every
// second round goes back:
//
//     stage    0 1 2 3 4 5         0 1 2 3 4 5
//     mesh     0 1 2 0 1 2    or   0 1 2 2 1 0
int MeshOfStage(int stage, int meshes, bool folds);
std::vector<int> StagesOfMesh(int mesh, int stages, int meshes, bool folds);

// Fills in all but `kind` and `stage`, by counting the actions of each kind and stage.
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
