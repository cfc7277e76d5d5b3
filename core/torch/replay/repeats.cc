#include "core/torch/replay/repeats.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <string>
#include <tuple>

#include "core/graph/key.h"
#include "core/memory/memory.h"

namespace meshplan {

// Finds the pieces, which of them are equal up to names, and which must run.
class Repeats::Finder {
 public:
  Finder(Repeats& repeats, const GivenValues& given)
      : repeats_(repeats),
        given_(given),
        program_(repeats.program_),
        pieces_(repeats.pieces_),
        is_pipeline_(program_.stages.size() > 1) {}

  void Find() {
    CutPieces();
    FollowValues();
    const std::vector<int> kinds = Kinds();
    const std::vector<int> twins = FirstEqual(kinds, reach_, reach_ + 1);
    for (int piece = 0; piece < size(); ++piece) pieces_[piece].twin = twins[piece];
    if (!is_pipeline_) ChooseRuns(FirstEqual(kinds, reach_, reach_));
  }

 private:
  // A value that lives for more pieces than this is known by its name, and not by where it is from.
  static constexpr int kMaxReach = 4;
  static constexpr int kAfterAll = std::numeric_limits<int>::max();

  struct Life {
    int call = -1, output = 0;  // Of its maker, if that is one of `calls_`.
    int parameter = -1;
    int first = -1, last = -1;   // The pieces that make and read it.
    int reader = -1, place = 0;  // The first piece to read it, and how many reads that had before.

    bool is_near() const { return call >= 0 && last - first <= kMaxReach; }
    bool is_private() const { return parameter >= 0 && first == last; }
  };

  int size() const { return static_cast<int>(pieces_.size()); }

  void CutPieces() {
    std::vector<int> ends(program_.segments.size());
    for (const Region& region : program_.regions) {
      ends[region.begin] = std::max(ends[region.begin], region.end);
    }
    for (const Stage& stage : program_.stages) {
      for (int begin = stage.begin; begin < stage.end; begin = pieces_.back().end) {
        pieces_.push_back({begin, is_pipeline_ ? stage.end : std::max(ends[begin], begin + 1)});
        first_calls_.push_back(static_cast<int>(calls_.size()));
        if (begin == stage.begin && stage.prologue) calls_.push_back(&*stage.prologue);
        for (int i = begin; i < pieces_.back().end; ++i) calls_.push_back(&program_.segments[i]);
      }
    }
    first_calls_.push_back(static_cast<int>(calls_.size()));
  }

  auto CallsOf(int piece) const {
    return std::views::iota(first_calls_[piece], first_calls_[piece + 1]);
  }

  void FollowValues() {
    for (int i = 0; i < program_.parameters.size(); ++i) {
      lives_[program_.parameters[i].name].parameter = i;
    }
    for (int piece = 0; piece < size(); ++piece) {
      int reads = 0;
      for (int call : CallsOf(piece)) {
        for (const std::string& name : calls_[call]->inputs) {
          Life& life = lives_[name];
          if (life.first < 0) life.first = piece;
          if (life.reader < 0) std::tie(life.reader, life.place) = std::pair(piece, reads);
          life.last = piece;
          ++reads;
        }
        for (int output = 0; const std::string& name : calls_[call]->outputs) {
          lives_[name] = {.call = call, .output = output++, .first = piece, .last = piece};
        }
      }
    }
    lives_[program_.loss].last = kAfterAll;
    for (const ProgramOutput& output : program_.outputs) lives_[output.value].last = kAfterAll;
    if (is_pipeline_) return;
    reach_ = 2;  // A view can make a storage last longer than any value.
    for (const Life& life : std::views::values(lives_)) {
      if (life.is_near()) reach_ = std::max(reach_, life.last - life.first);
    }
  }

  // For each piece, a number that only equal pieces share.
  std::vector<int> Kinds() {
    absl::flat_hash_map<std::string, int> firsts;
    std::vector<int> kinds;
    auto region = program_.regions.begin();
    for (int index = 0; index < size(); ++index) {
      Piece& piece = pieces_[index];
      piece.groups = repeats_.groups_.size();
      piece.parameters = repeats_.parameters_.size();
      Key key;
      for (; region != program_.regions.end() && region->begin < piece.end; ++region) {
        key.Add({region->begin - piece.begin, region->end - piece.begin, region->recompute,
                 region->offload ? index : -1});  // What is offloaded is counted as it runs.
      }
      key.Add(first_calls_[index + 1] - first_calls_[index]).Add(piece.end - piece.begin);
      bool reads_far = false;
      for (int call : CallsOf(index)) reads_far |= AddCall(call, index, key);
      if (is_pipeline_) AddGroups(program_.stages[index].shared_groups, piece, key);
      const auto [first, is_new] = firsts.try_emplace(key.bytes(), index);
      // The first to save a far value is the one whose backward frees it.
      kinds.push_back(is_new && reads_far && !is_pipeline_ ? size() + index : first->second);
    }
    return kinds;
  }

  // Returns whether it reads a value by name.
  bool AddCall(int call, int piece, Key& key) {
    const Segment& segment = *calls_[call];
    key.Add(segment.graph).Add(segment.keep.size());
    for (NodeId id : segment.keep) key.Add(id);
    key.Add(segment.deferred.size());
    for (NodeId id : segment.deferred) key.Add(id);
    bool reads_far = false;
    for (const std::string& name : segment.inputs) {
      const Life& life = lives_.at(name);
      key.Add({life.is_near(), life.is_private(), life.last == piece});
      if (life.is_near()) {
        key.Add(call - life.call).Add(life.output);
      } else if (life.is_private()) {
        const Parameter& parameter = program_.parameters[life.parameter];
        key.Add(repeats_.parameters_.Add(life.parameter) - pieces_[piece].parameters);
        key.Add(parameter.input.type).Add(parameter.input.requires_grad);
        key.Add(absl::MakeConstSpan(&parameter.placement, 1));
      } else if (life.reader == life.last && given_.contains(name)) {
        key.Add(life.place).Add(given_.at(name).type).Add(given_.at(name).freed_bytes);
      } else {
        key.Add(name);
        reads_far = true;
      }
    }
    for (const std::string& name : segment.outputs) {
      const Life& life = lives_.at(name);
      key.Add(life.is_near() ? life.last - piece : -1 - piece);
    }
    AddGroups(segment.groups, pieces_[piece], key);
    return reads_far;
  }

  // Only what a pass sees of them. The account deals with their storage.
  void AddGroups(const std::vector<int>& groups, const Piece& piece, Key& key) {
    key.Add(groups.size());
    for (int index : groups) {
      const ParameterGroup& group = program_.groups[index];
      key.Add(repeats_.groups_.Add(index) - piece.groups).Add(group.storage.has_axes());
      key.Add(group.compute_dtype ? group.compute_dtype->name() : "").Add(group.parameters.size());
      for (int member : group.parameters) {
        const int position = repeats_.parameters_.positions[member];
        key.Add(position < 0).Add(position < 0 ? member : position - piece.parameters);
      }
    }
  }

  // For each position, the first one with the same kinds from `before` it to before `after` it.
  static std::vector<int> FirstEqual(const std::vector<int>& kinds, int before, int after) {
    std::vector<int> padded(before, -1), firsts;
    padded.insert(padded.end(), kinds.begin(), kinds.end());
    padded.resize(padded.size() + after, -1);
    absl::flat_hash_map<absl::Span<const int>, int> known;
    firsts.reserve(kinds.size());
    for (int i = 0; i < kinds.size(); ++i) {
      const absl::Span<const int> window = absl::MakeConstSpan(padded).subspan(i, before + after);
      firsts.push_back(known.try_emplace(window, i).first->second);
    }
    return firsts;
  }

  // It jumps between cuts that look the same from both sides, over pieces that all have a twin.
  void ChooseRuns(const std::vector<int>& cuts) {
    std::vector<int> targets(size());
    absl::flat_hash_map<int, int> last_equal;
    for (int piece = size() - 1; piece >= 0; --piece) {
      if (pieces_[piece].twin == piece) last_equal.clear();
      targets[piece] = last_equal.try_emplace(cuts[piece], piece).first->second;
    }
    std::vector<Run>& runs = repeats_.runs_ = {{}};
    for (int piece = 0; piece < size(); ++piece) {
      if (targets[piece] > piece) {
        runs.push_back({pieces_[targets[piece]].begin, 0, Renames(piece, targets[piece])});
        piece = targets[piece];
      }
      pieces_[piece].twin = piece;
      runs.back().end = pieces_[piece].end;
    }
  }

  decltype(Run::renames) Renames(int from, int to) const {
    decltype(Run::renames) renames;
    const int shift = first_calls_[to] - first_calls_[from];
    for (int call = first_calls_[from - reach_]; call < first_calls_[from]; ++call) {
      for (const std::string& name : calls_[call]->outputs) {
        const Life& life = lives_.at(name);
        if (life.last >= from)
          renames.emplace_back(name, calls_[call + shift]->outputs[life.output]);
      }
    }
    return renames;
  }

  Repeats& repeats_;
  const GivenValues& given_;
  const Program& program_;
  std::vector<Piece>& pieces_;
  const bool is_pipeline_;
  std::vector<const Segment*> calls_;  // The stages' prologues and segments, in order.
  std::vector<int> first_calls_;       // By piece, and for the end.
  absl::flat_hash_map<std::string_view, Life> lives_;
  int& reach_ = repeats_.reach_;
};

int Repeats::Order::Add(int index) {
  if (positions[index] < 0) {
    positions[index] = size();
    indices.push_back(index);
  }
  return positions[index];
}

int Repeats::Order::Shifted(int index, int by) const {
  return positions[index] < 0 ? index : indices.at(positions[index] + by);
}

Repeats::Repeats(const Program& program)
    : program_(program), groups_(program.groups.size()), parameters_(program.parameters.size()) {}

void Repeats::Find(const GivenValues& given) {
  const auto is_empty = [](const Stage& stage) { return stage.begin == stage.end; };
  if (std::ranges::none_of(program_.stages, is_empty)) Finder(*this, given).Find();
}

int Repeats::TwinOf(int stage) const { return pieces_.empty() ? stage : pieces_[stage].twin; }

std::vector<Repeats::Run> Repeats::RunsOf(int stage) const {
  if (!runs_.empty()) return runs_;
  return {{program_.stages[stage].begin, program_.stages[stage].end}};
}

PassSpan Repeats::Moved(PassSpan span, const Piece& piece) const {
  const Piece& twin = pieces_[piece.twin];
  if (span.segment >= 0) {
    const int from = std::exchange(*span.segment, *span.segment + piece.begin - twin.begin);
    if (span.node) span.node = Moved(*span.node, from, *span.segment);
  }
  int& index = span.event.index;
  if (span.event.kind == PassEvent::kGradient) {
    index = parameters_.Shifted(index, piece.parameters - twin.parameters);
  } else if (span.event.names_group()) {
    index = groups_.Shifted(index, piece.groups - twin.groups);
  }
  return span;
}

// The backward of a segment's hooks belongs to the last node before it.
NodeId Repeats::Moved(NodeId origin, int from_segment, int to_segment) const {
  const std::vector<NodeId>& from = program_.segments[from_segment].origins;
  if (origin < from.front()) return program_.segments[to_segment - 1].origins.back();
  return program_.segments[to_segment]
      .origins[std::ranges::lower_bound(from, origin) - from.begin()];
}

// For each piece, how many ran before its twin.
std::vector<int> Repeats::Turns() const {
  std::vector<int> turns;
  turns.reserve(pieces_.size());
  for (int ran = 0; const Piece& piece : pieces_)
    turns.push_back(piece.twin == turns.size() ? ran++ : turns[piece.twin]);
  return turns;
}

// A storage is known by the piece that makes it, and by how many that one has made before. Without
// regions, each piece is one segment.
void Repeats::FillNodes(Recording& recording) const {
  using Name = std::pair<int, int>;
  const std::vector<Recording::Node> nodes = std::exchange(recording.nodes, {});
  const std::vector<int64_t> bytes = std::exchange(recording.storage_bytes, {});
  recording.nodes.resize(program_.segments.back().origins.back() + 1);
  const std::vector<int> turns = Turns();
  std::vector<int> ran;                        // By turn.
  absl::flat_hash_map<StorageId, Name> names;  // With a turn for the piece.
  absl::flat_hash_map<Name, StorageId> ids;
  for (int piece = 0; piece < pieces_.size(); ++piece) {
    const int twin = pieces_[piece].twin;
    if (twin == piece) ran.push_back(piece);
    int made = 0;
    const auto rename = [&](StorageId& storage) {
      const auto [name, is_first] = names.try_emplace(storage, turns[twin], made);
      made += is_first;
      const auto [turn, number] = name->second;
      const int distance = turns[twin] - turn;
      const auto [id, is_new] =
          ids.try_emplace({distance <= reach_ ? piece - distance : ran[turn], number}, ids.size());
      if (is_new) recording.storage_bytes.push_back(bytes[storage]);
      storage = id->second;
    };
    for (NodeId last = -1; NodeId origin : program_.segments[twin].origins) {
      if (std::exchange(last, origin) == origin) continue;
      Recording::Node& node = recording.nodes[Moved(origin, twin, piece)] = nodes[origin];
      for (auto* list : {&node.used, &node.saved, &node.results})
        std::ranges::for_each(*list, rename);
    }
  }
}

// It starts at `level` bytes, where the pieces that ran started at `run_level`.
void Repeats::FillPass(PassTimeline& pass, MemoryByKind run_level, MemoryByKind level,
                       bool is_backward, RepeatedBlocks& blocks) const {
  const auto count = static_cast<int>(pieces_.size());
  std::vector<std::vector<PassSpan>> changes(count);  // Each span's bytes from its own start.
  for (int piece = is_backward ? count - 1 : 0; PassSpan span : std::exchange(pass.spans, {})) {
    if (span.segment >= 0) {
      piece = std::ranges::upper_bound(pieces_, *span.segment, {}, &Piece::end) - pieces_.begin();
    }
    span.peak -= run_level;
    span.end -= std::exchange(run_level, span.end);
    blocks.Learn(piece, is_backward, span.blocks);
    changes[piece].push_back(std::move(span));
  }
  for (int i = 0; i < count; ++i) {
    const int index = is_backward ? count - 1 - i : i;
    const Piece& piece = pieces_[index];
    for (const PassSpan& change : changes[piece.twin]) {
      PassSpan& span = pass.spans.emplace_back(Moved(change, piece));
      blocks.Renumber(index, piece.twin, absl::MakeSpan(span.blocks));
      span.peak += level;
      span.end = level += change.end;
    }
  }
}

bool Repeats::Fill(std::vector<StageTimeline>& stages, Recording& recording) const {
  Replay& replay = recording.replay;
  if (runs_.size() > 1) {
    if (!recording.nodes.empty()) FillNodes(recording);
    PassTimeline &forward = stages.front().forward, &backward = stages.front().backward;
    const MemoryByKind run_level = forward.spans.back().end;
    RepeatedBlocks blocks(Turns(), reach_);
    FillPass(forward, {}, {}, /*is_backward=*/false, blocks);
    FillPass(backward, run_level, forward.spans.back().end, /*is_backward=*/true, blocks);
    if (!blocks.is_whole()) return false;
  }
  for (int index = 0; index < pieces_.size(); ++index) {
    const Piece &piece = pieces_[index], &twin = pieces_[piece.twin];
    if (piece.twin == index) continue;
    const auto segments = replay.segments.begin();
    std::copy(segments + twin.begin, segments + twin.end, segments + piece.begin);
    if (!runs_.empty()) continue;
    replay.stage_prologues[index] = replay.stage_prologues[piece.twin];
    StageTimeline& stage = stages[index] = stages[piece.twin];
    for (PassTimeline* pass : {&stage.forward, &stage.backward, &stage.weights}) {
      for (PassSpan& span : pass->spans) span = Moved(span, piece);
    }
  }
  return true;
}

}  // namespace meshplan
