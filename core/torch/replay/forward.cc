#include "core/torch/replay/forward.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "core/torch/fake/collective.h"

namespace meshplan {
namespace {

// Those that a node changes in place. Normalizations' schemas do not say that they do.
std::vector<int> WrittenInputs(const Interpreter& interpreter) {
  const Graph& graph = interpreter.graph();
  std::vector<bool> is_written = interpreter.WrittenValues();
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph.nodes[id].collective) continue;
    for (const Argument& arg : interpreter.op(id).args()) {
      const auto* value = std::get_if<Argument::Value>(&arg.data);
      if (value != nullptr && arg.name.starts_with("running_")) is_written[value->id] = true;
    }
  }
  std::vector<int> written;
  for (int i = 0; i < graph.inputs.size(); ++i) {
    if (is_written[graph.inputs[i].value]) written.push_back(i);
  }
  return written;
}

}  // namespace

ForwardPass::ForwardPass(const Program& program, NamedTensors parameters, FakeDevice& device,
                         Simulator& simulator, Recorder& recorder, DeferredGradients& deferred)
    : program_(program),
      parameters_(std::move(parameters)),
      device_(device),
      simulator_(simulator),
      recorder_(recorder),
      deferred_(deferred) {
  for (const Graph& graph : program.graphs) {
    interpreters_.push_back(OrThrow(Interpreter::Create(graph, device.device())));
    written_.push_back(WrittenInputs(interpreters_.back()));
  }
}

void ForwardPass::FindReaders(const Stage& stage, absl::Span<const std::string> results) {
  last_reader_.clear();
  if (stage.prologue) {
    for (const std::string& name : stage.prologue->inputs) last_reader_[name] = stage.begin - 1;
  }
  for (int index = stage.begin; index < stage.end; ++index) {
    for (const std::string& name : program_.segments[index].inputs) last_reader_[name] = index;
  }
  for (const std::string& name : results) last_reader_[name] = stage.end;
}

ForwardPass::Borders ForwardPass::BordersOf(const Region& region) const {
  Borders borders;
  absl::flat_hash_set<std::string_view> known;
  for (int index = region.begin; index < region.end; ++index) {
    const Segment& segment = program_.segments[index];
    for (const std::string& name : segment.inputs) {
      if (!parameters_.contains(name) && known.insert(name).second) borders.inputs.push_back(name);
    }
    for (int input : written_.at(segment.graph)) borders.written.insert(segment.inputs.at(input));
    for (const std::string& name : segment.outputs) {
      known.insert(name);
      if (IsReadFrom(name, region.end)) borders.outputs.push_back(name);
    }
  }
  return borders;
}

void ForwardPass::RunPrologue(NamedTensors& values) {
  const Segment& prologue = program_.prologue;
  device_.set_work(&recorder_.replay().prologue.forward);
  const Tensors results = RunSegment(prologue, {}, values);
  for (size_t i = 0; i < results.size(); ++i) values[prologue.outputs[i]] = results[i];
}

// Leaves of `values` what the stage reads, and of that the first micro-batch's part.
void ForwardPass::TakeMicroBatch(const Stage& stage, NamedTensors& values) const {
  absl::erase_if(values,
                 [&](const auto& value) { return !IsReadFrom(value.first, stage.begin - 1); });
  const int count = program_.schedule.micro_batches;
  for (const auto& [name, rows] : program_.schedule.splits) {
    if (count == 1 || !values.contains(name)) continue;
    const Split& split = rows.split;
    at::Tensor& value = values.at(name);
    value = value.unflatten(split.dim, {split.blocks, count, -1})
                .select(split.dim + 1, 0)
                .flatten(split.dim, split.dim + 1)
                .contiguous();
  }
}

void ForwardPass::StartStage(int index, NamedTensors& values,
                             absl::Span<const std::string> results) {
  const Stage& stage = program_.stages[index];
  FindReaders(stage, results);
  device_.set_work(&recorder_.replay().stage_prologues[index]);
  TakeMicroBatch(stage, values);
  if (const std::optional<Segment>& prologue = stage.prologue) {
    Advance(prologue->inputs, prologue->outputs, RunSegment(*prologue, {}, values), stage.begin,
            values);
  }
  const auto stay = [&](const at::Tensor& tensor) {
    recorder_.Ignore(tensor);
    resident_.emplace(tensor.storage().unsafeGetStorageImpl(),
                      tensor.storage().getWeakStorageImpl());
  };
  if (index == 0) std::ranges::for_each(std::views::values(parameters_), stay);
  std::ranges::for_each(std::views::values(values), stay);
}

Tensors ForwardPass::RunStage(int index, absl::Span<const Repeats::Run> runs, NamedTensors values,
                              absl::Span<const std::string> results) {
  const Stage& stage = program_.stages[index];
  for (int group : stage.shared_groups) EnterGroup(group, {});
  for (const auto& [begin, end, renames] : runs) {
    NamedTensors renamed;
    for (const auto& [from, to] : renames) renamed[to] = std::move(values.extract(from).mapped());
    values.merge(renamed);
    RunRange(begin, end, program_.regions, {}, values);
  }
  offloader_.EndPass();
  recorder_.FinishForward();
  Tensors found = LookUp(results, values);
  for (int group : std::views::reverse(stage.shared_groups)) LeaveGroup(group, {found.data(), 1});
  recorder_.EndSpan({PassEvent::kFinishForward});
  for (const std::string& name : results) values.erase(name);
  unread_ = std::move(values);
  return found;
}

void ForwardPass::RunRange(int begin, int end, absl::Span<const Region> regions,
                           const Context& context, NamedTensors& values) {
  for (int index = begin; index < end;) {
    while (!regions.empty() && regions.front().begin < index) regions.remove_prefix(1);
    if (!regions.empty() && regions.front().begin == index) {
      const auto run = [&] { RunRegion(regions, context, values); };
      regions.front().offload ? offloader_.RunRegion(run, recorder_.replay()) : run();
      index = regions.front().end;
      continue;
    }
    if (!context.again) recorder_.StartForward(index);
    const Segment& segment = program_.segments[index++];
    Advance(segment.inputs, segment.outputs, RunSegment(segment, context, values), index, values);
  }
}

void ForwardPass::RunRegion(absl::Span<const Region> regions, Context context,
                            NamedTensors& values) {
  const Region& region = regions.front();
  if (region.recompute) {
    if (!borders_.contains(&region)) borders_[&region] = BordersOf(region);
    const Borders& borders = borders_.at(&region);
    context.kept = std::make_shared<KeptResults>(device_);
    const auto body = [=, this, &region, &borders](absl::Span<const at::Tensor> given, bool again) {
      const absl::Cleanup restore = [&, work = device_.work()] {
        if (again) device_.set_work(work);
      };
      if (again) device_.set_work(&recorder_.segment().recompute);
      NamedTensors inner;
      for (size_t i = 0; i < given.size(); ++i) inner[borders.inputs[i]] = given[i];
      RunRange(region.begin, region.end, regions.subspan(1), {context.again || again, context.kept},
               inner);
      return LookUp(borders.outputs, inner);
    };
    // State must advance only once, so the recomputation gets copies of it.
    Tensors inputs = LookUp(borders.inputs, values), saved = inputs;
    for (size_t i = 0; i < saved.size(); ++i) {
      if (borders.written.contains(borders.inputs[i])) saved[i] = saved[i].clone();
    }
    Advance(borders.inputs, borders.outputs, RunCheckpointed(body, inputs, saved, device_),
            region.end, values);
  } else {
    RunRange(region.begin, region.end, regions.subspan(1), context, values);
  }
}

Tensors ForwardPass::RunSegment(const Segment& segment, const Context& context,
                                const NamedTensors& values) {
  Tensors inputs = LookUp(segment.inputs, values);
  if (context.again) {  // It goes round FSDP2's hooks, which are for one forward and one backward.
    auto units = std::views::filter(
        segment.groups, [&](int group) { return program_.groups[group].storage.has_axes(); });
    const absl::Cleanup release = [&] {
      for (int group : units) recorder_.EndSpan({PassEvent::kRelease, group});
    };
    for (int group : units) recorder_.EndSpan({PassEvent::kRegather, group});
    Tensors outputs = RunGraph(segment, context, inputs);
    for (int group : units) CopyViews(group, absl::MakeSpan(outputs));
    return outputs;
  }

  std::vector<at::Tensor*> activations;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!parameters_.contains(segment.inputs[i])) activations.push_back(&inputs[i]);
  }
  for (int group : segment.groups) EnterGroup(group, activations);
  Tensors outputs = RunGraph(segment, context, inputs);
  for (int group : std::views::reverse(segment.groups)) LeaveGroup(group, absl::MakeSpan(outputs));
  offloader_.FreeWhatHasLeft();
  return outputs;
}

void ForwardPass::EnterGroup(int group, absl::Span<at::Tensor* const> inputs) {
  if (!program_.groups[group].storage.has_axes())
    return recorder_.EndSpan({PassEvent::kCast, group});
  recorder_.EndSpan({PassEvent::kPreForward, group});
  Tensors watched;
  for (const at::Tensor* input : inputs) {
    if (input->requires_grad()) watched.push_back(*input);
  }
  if (watched.empty()) return;
  watched = RecordFunction(watched, watched, [this, group](Tensors gradients) {
    recorder_.EndSpan({PassEvent::kPostBackward, group});
    return gradients;
  });
  auto replacement = watched.begin();
  for (at::Tensor* input : inputs) {
    if (input->requires_grad()) *input = *replacement++;
  }
}

void ForwardPass::CopyViews(int group, absl::Span<at::Tensor> outputs) const {
  for (at::Tensor& output : outputs) {
    const auto is_viewed = [&](int member) {
      return output.is_alias_of(parameters_.at(program_.parameters[member].name));
    };
    if (std::ranges::any_of(program_.groups[group].parameters, is_viewed)) output = output.clone();
  }
}

void ForwardPass::LeaveGroup(int group, absl::Span<at::Tensor> outputs) {
  if (!program_.groups[group].storage.has_axes()) return;
  CopyViews(group, outputs);
  for (const at::Tensor& output : outputs) {
    if (!output.requires_grad()) continue;
    BeforeBackwardOf(output,
                     [this, group] { recorder_.EndSpan({PassEvent::kPreBackward, group}); });
  }
  recorder_.EndSpan({PassEvent::kPostForward, group});
}

Tensors ForwardPass::RunGraph(const Segment& segment, const Context& context,
                              const Tensors& inputs) {
  const FakeDevice::Interceptor in_kept_node = [&](auto& stack, absl::FunctionRef<void()> run) {
    context.again ? context.kept->Restore(stack) : context.kept->Keep(stack, run);
  };
  const absl::Cleanup restore = [&] {
    if (context.kept) device_.set_interceptor(nullptr);
  };
  const Graph& graph = program_.graphs.at(segment.graph);
  TORCH_CHECK(
      inputs.size() == graph.inputs.size() && segment.outputs.size() == graph.outputs.size(),
      "a segment's inputs and outputs are not those of graph ", segment.graph);
  Interpreter::Hooks hooks;
  hooks.before = [&](NodeId id) {
    if (id < segment.origins.size()) recorder_.BeforeNode(segment.origins[id]);
    if (!context.kept) return;
    device_.set_interceptor(std::ranges::count(segment.keep, id) > 0 ? in_kept_node : nullptr);
  };
  hooks.call = [&](const Node& node, const Operator& op, absl::Span<const at::Tensor> values) {
    if (recorder_.is_in_node()) {
      for (ValueId operand : node.Operands()) recorder_.Use(values[operand]);
    }
    const auto call = [&](absl::Span<const at::Tensor> given) {
      return simulator_.Call(node, op, given);
    };
    if (std::ranges::count(segment.deferred, &node - graph.nodes.data()) == 0) return call(values);
    return deferred_.Linear(static_cast<int>(&segment - program_.segments.data()), node, values,
                            call);
  };
  hooks.start_collective = [&](const Collective& collective, const at::Tensor& input) {
    recorder_.Use(input);
    return StartCollective(collective, input, device_);
  };
  hooks.after = [&](NodeId /*id*/, absl::Span<const at::Tensor> outputs) {
    for (const at::Tensor& output : outputs) recorder_.Use(output);
  };
  return OrThrow(interpreters_[segment.graph].Run(inputs, hooks));
}

void ForwardPass::Advance(absl::Span<const std::string> inputs,
                          absl::Span<const std::string> outputs, const Tensors& results, int end,
                          NamedTensors& values) const {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (IsReadFrom(outputs[i], end)) values[outputs[i]] = results[i];
  }
  for (const std::string& name : inputs) {
    if (!IsReadFrom(name, end)) values.erase(name);
  }
}

bool ForwardPass::IsReadFrom(std::string_view name, int segment) const {
  const auto found = last_reader_.find(name);
  return found != last_reader_.end() && found->second >= segment;
}

Tensors ForwardPass::LookUp(absl::Span<const std::string> names, const NamedTensors& values) const {
  Tensors tensors;
  for (const std::string& name : names) {
    const NamedTensors& home = parameters_.contains(name) ? parameters_ : values;
    TORCH_CHECK(home.contains(name), "the program has no value ", Quoted(name));
    tensors.push_back(home.at(name));
  }
  return tensors;
}

}  // namespace meshplan
