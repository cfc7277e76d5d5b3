// The parts of a program that a replay need not run, since they would do what another has done.
//
// A program is cut into pieces: the stages of a pipeline, and else its outermost regions and the
// segments between them. A stage runs on its own, so equal stages do the same. A smaller piece
// shares tensors with its neighbours, so it has a twin only among equal neighbours too:
//
//     pieces    E A B B B B B B B B B B H        with a reach of one piece
//     runs      E A B B . . . . . . . B H
//
// It refers to the program.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_REPEATS_H_
#define MESHPLAN_CORE_TORCH_REPLAY_REPEATS_H_

#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/memory/pass_events.h"
#include "core/program/program.h"
#include "core/torch/replay/repeated_blocks.h"

namespace meshplan {

class Repeats {
 public:
  // Segments that run one after the other.
  struct Run {
    int begin = 0, end = 0;
    // The values that the run before has left, and the names by which this one reads them.
    std::vector<std::pair<std::string_view, std::string_view>> renames;
  };

  // An input or a side value, as far as a piece that is its only reader can tell it from others.
  struct Given {
    TensorType type;
    int64_t freed_bytes = 0;  // Once nothing holds it any more.
  };
  using GivenValues = absl::flat_hash_map<std::string_view, Given>;

  // Everything runs until `Find` is called.
  explicit Repeats(const Program& program);

  // Values that `given` lacks are known by their names, so their readers are not alike.
  void Find(const GivenValues& given);

  // The first stage that does the same.
  int TwinOf(int stage) const;
  std::vector<Run> RunsOf(int stage) const;

  // Gives what did not run the spans, the work and the recorded nodes of its twin. Returns false if
  // it cannot tell which blocks those spans free.
  [[nodiscard]] bool Fill(std::vector<StageTimeline>& stages, Recording& recording) const;

 private:
  class Finder;

  struct Piece {
    int begin = 0, end = 0;  // Segments.
    int twin = 0;            // Itself, if it runs.
    // How many of each the pieces before it are the first to use.
    int groups = 0, parameters = 0;
  };

  // Indices in the order of their first use, so that twins differ by a constant.
  struct Order {
    explicit Order(size_t size) : positions(size, -1) {}

    int Add(int index);  // Returns its position.
    int size() const { return static_cast<int>(indices.size()); }
    int Shifted(int index, int by) const;  // One that was never added stays.

    std::vector<int> indices, positions;
  };

  // A span of the piece's twin, as the piece's own.
  PassSpan Moved(PassSpan span, const Piece& piece) const;
  NodeId Moved(NodeId origin, int from_segment, int to_segment) const;
  std::vector<int> Turns() const;
  void FillNodes(Recording& recording) const;
  void FillPass(PassTimeline& pass, MemoryByKind run_level, MemoryByKind level, bool is_backward,
                RepeatedBlocks& blocks) const;

  const Program& program_;
  std::vector<Piece> pieces_;
  std::vector<Run> runs_;  // Of a single stage.
  int reach_ = 0;          // So many pieces on either side can matter to one.
  Order groups_, parameters_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_REPEATS_H_
