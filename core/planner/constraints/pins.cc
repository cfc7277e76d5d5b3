#include "core/planner/constraints/pins.h"

#include <string_view>
#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/tuning.h"

namespace meshplan {
namespace {

// Whether the pattern is the name, or the name of a module around it.
bool Matches(std::string_view pattern, std::string_view name) {
  std::vector<std::string_view> texts = absl::StrSplit(pattern, '*');
  const std::string_view last = texts.back();
  texts.pop_back();
  size_t position = 0;
  for (size_t i = 0; i < texts.size(); position += texts[i++].size()) {
    position = name.find(texts[i], position);
    if (position == std::string_view::npos || (i == 0 && position != 0)) return false;
  }
  for (; (position = name.find(last, position)) != std::string_view::npos; ++position) {
    if (texts.empty() && position != 0) return false;
    const size_t end = position + last.size();
    if (end == name.size() || name[end] == '.') return true;
  }
  return false;
}

std::string Source(const PlanOptions& options, size_t index) {
  return absl::StrCat("pins[", index, "] (", Quoted(options.pins[index].pattern), ")");
}

struct Spec : PlacementPin {
  int rank = 0;
};

absl::StatusOr<Spec> ParseSpec(const PlanOptions& options, size_t index, std::string_view given) {
  const std::string text = absl::AsciiStrToUpper(given);
  const auto invalid = [&](const auto&... why) {
    return Invalid(Source(options, index), ": placement ", Quoted(text), " ", why...);
  };
  if (options.mesh.empty()) return invalid("needs a given mesh, whose axes it names");
  Spec spec{{Shape(options.mesh.size(), Spec::kUnsplit), Source(options, index)}};
  for (size_t i = 0; i < text.size(); ++spec.rank) {
    const char letter = text[i++];
    const size_t first_digit = i;
    for (; letter == 'S' && i < text.size() && absl::ascii_isdigit(text[i]); ++i) {
      const int axis = text[i] - '0';
      if (axis >= options.mesh.size()) {
        return invalid("names axis ", axis, ", but the mesh has ", options.mesh.size());
      }
      if (spec.split_dims[axis] != Spec::kUnsplit) return invalid("names an axis twice");
      if (options.mesh[axis] > 1) spec.split_dims[axis] = spec.rank;
    }
    if (letter != 'R' && i == first_digit) {
      return invalid("must have R, or S and a mesh axis, for each dimension, as in S1R");
    }
  }
  return spec;
}

bool Holds(const Model& model, size_t segment, const Pin& pin) {
  return absl::c_any_of(model.partition.segments[segment].nodes, [&](NodeId id) {
    return Matches(pin.pattern, model.graph.nodes[id].module_path);
  });
}

// Each returns whether the pin matches anything.
absl::StatusOr<bool> PinParameters(const PlanOptions& options, size_t index, const Model& model,
                                   Pins& pins) {
  const Pin& pin = options.pins[index];
  const auto matches = [&](std::string_view name) { return Matches(pin.pattern, name); };
  bool matched = false;
  for (const Input& input : model.graph.inputs) {
    const std::string& name = model.graph.value_names[input.value];
    if (input.kind != InputKind::kParameter) continue;
    if (!matches(name) && absl::c_none_of(input.aliases, matches)) continue;
    matched = true;
    ParameterPin& fixed = pins.parameters[input.value];
    fixed.source = Source(options, index);
    if (pin.sharded || pin.on_host) {
      fixed.sharded = pin.sharded;
      fixed.on_host = pin.on_host;
    }
    if (pin.placement.empty()) continue;
    ASSIGN_OR_RETURN(const Spec spec, ParseSpec(options, index, pin.placement));
    if (spec.rank != input.type.rank()) {
      return Invalid(fixed.source, ": placement ", Quoted(pin.placement), " has ", spec.rank,
                     " dimensions, but parameter ", Quoted(name), " has ", input.type.rank());
    }
    fixed.split_dims = spec.split_dims;
  }
  return matched;
}

bool PinSegments(const Pin& pin, const Model& model, Pins& pins) {
  bool matched = false;
  for (size_t i = 0; i < pins.keep.size(); ++i) {
    if (!Holds(model, i, pin)) continue;
    if (pin.keep) pins.keep[i] = pin.keep;
    if (pin.offload) pins.offload[i] = pin.offload;
    matched = true;
  }
  return matched;
}

bool PinInputs(const Pin& pin, const Spec& spec, const Model& model, Pins& pins) {
  bool matched = false;
  for (size_t i = 0; i < model.partition.segments.size(); ++i) {
    const std::optional<ValueId> input = model.partition.segments[i].input;
    if (!input || model.type(*input).rank() != spec.rank || !Holds(model, i, pin)) continue;
    pins.inputs[i] = spec;
    matched = true;
  }
  return matched;
}

bool PinQueries(const Pin& pin, const Spec& spec, const Model& model, Pins& pins) {
  bool matched = false;
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    const Node& node = model.graph.nodes[id];
    if (!IsAttention(node) || !Matches(pin.pattern, node.module_path) ||
        model.type(node.outputs.front()).rank() != spec.rank)
      continue;
    pins.queries[id] = spec;
    matched = true;
  }
  return matched;
}

// Leaves it to the search for as many matrices as the host can hold, if they are split over all
// devices. The solver knows only the devices' memory.
void OfferHost(const PlanOptions& options, const Model& model, Pins& pins) {
  if (options.layout || options.target || options.residence) return;
  int64_t room = options.cluster.offload_bytes();
  for (const bool is_pinned : {true, false}) {
    for (const Input& input : model.graph.inputs) {
      ParameterPin& pin = pins.parameters[input.value];
      if (input.kind != InputKind::kParameter || pin.sharded || pin.on_host != is_pinned) continue;
      const bool suits = input.type.elements() >= kTuning.min_host_elements &&
                         (!input.requires_grad || options.optimizer.is_elementwise);
      const int64_t bytes = HostBytes(
          {input.stored(), input.type.elements() / options.cluster.devices(), input.type.shape},
          input.requires_grad, options.optimizer);
      if (!is_pinned && (!suits || room <= 0 || bytes > room)) continue;
      room -= bytes;
      if (!is_pinned) pin.on_host.reset();
    }
  }
}

}  // namespace

bool PlacementPin::Allows(const Placement& placement) const {
  for (size_t axis = 0; axis < split_dims.size(); ++axis) {
    const bool is_split = placement[axis].kind == AxisPlacement::kShard;
    if (split_dims[axis] != (is_split ? placement[axis].split.dim : kUnsplit)) return false;
  }
  return true;
}

absl::Status ValidatePins(const PlanOptions& options) {
  for (size_t index = 0; index < options.pins.size(); ++index) {
    const Pin& pin = options.pins[index];
    bool fixes = pin.sharded || pin.on_host || pin.keep || pin.offload;
    for (const std::string& spec : {pin.placement, pin.input, pin.queries}) {
      if (spec.empty()) continue;
      RETURN_IF_ERROR(ParseSpec(options, index, spec).status());
      fixes = true;
    }
    if (!fixes)
      return Invalid(Source(options, index),
                     " fixes nothing: set placement, storage, keep, offload, input or queries");
  }
  return absl::OkStatus();
}

absl::StatusOr<Pins> ResolvePins(const PlanOptions& options, const Model& model) {
  Pins pins;
  pins.parameters.resize(model.graph.inputs.size());
  pins.keep.resize(model.partition.segments.size());
  pins.offload.resize(model.partition.segments.size());
  pins.inputs.resize(model.partition.segments.size() + 1);
  for (size_t index = 0; index < options.pins.size(); ++index) {
    const Pin& pin = options.pins[index];
    if (!pin.placement.empty() || pin.sharded || pin.on_host) {
      ASSIGN_OR_RETURN(const bool matched, PinParameters(options, index, model, pins));
      if (!matched) return Invalid(Source(options, index), " matches no parameter");
    }
    if ((pin.keep || pin.offload) && !PinSegments(pin, model, pins)) {
      return Invalid(Source(options, index), " matches no module that takes part in training");
    }
    for (const auto& [text, apply, what] :
         {std::tuple{pin.input, PinInputs, "block whose input has "},
          std::tuple{pin.queries, PinQueries, "fused attention whose queries have "}}) {
      if (text.empty()) continue;
      ASSIGN_OR_RETURN(const Spec spec, ParseSpec(options, index, text));
      if (!apply(pin, spec, model, pins))
        return Invalid(spec.source, " matches no ", what, spec.rank, " dimensions");
    }
  }
  OfferHost(options, model, pins);
  return pins;
}

}  // namespace meshplan
