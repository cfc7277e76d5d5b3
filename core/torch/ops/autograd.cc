#include "core/torch/ops/autograd.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>

#include <limits>
#include <memory>
#include <queue>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

namespace autograd = torch::autograd;

thread_local const SavedTensorHooks::Pack* current_pack = nullptr;

class PackedTensor : public autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = (*current_pack)(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorHooks::Unpack unpack_;
};

// LibTorch asks the default engine for hooks, and that is all that this one is for.
class HookedEngine : public autograd::Engine {
 public:
  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_pack == nullptr ? nullptr : std::make_unique<PackedTensor>();
  }
};

autograd::Engine& GetHookedEngine() {
  static auto* const engine = new HookedEngine;
  return *engine;
}

class CustomFunction : public autograd::Node {
 public:
  CustomFunction(autograd::edge_list inputs, std::function<Tensors(Tensors)> backward)
      : Node(std::move(inputs)), backward_(std::move(backward)) {}

 private:
  Tensors apply(Tensors&& gradients) override {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    return backward_(std::move(gradients));
  }

  std::function<Tensors(Tensors)> backward_;
};

class PreHook : public autograd::FunctionPreHook {
 public:
  explicit PreHook(std::function<void()> hook) : hook_(std::move(hook)) {}

  Tensors operator()(const Tensors& gradients) override {
    hook_();
    return gradients;
  }

 private:
  std::function<void()> hook_;
};

class AccumulationHook : public autograd::PostAccumulateGradHook {
 public:
  explicit AccumulationHook(std::function<void(at::Tensor&)> hook) : hook_(std::move(hook)) {}

  void operator()(const at::Tensor& leaf) override { hook_(leaf.mutable_grad()); }

 private:
  std::function<void(at::Tensor&)> hook_;
};

// Like the engine, it adds in place where nothing else can see the sum.
void Accumulate(at::Tensor& sum, at::Tensor term) {
  if (!term.defined()) return;
  if (!sum.defined()) {
    sum = std::move(term);
  } else if (!sum._is_zerotensor() && sum.is_non_overlapping_and_dense() && sum.use_count() == 1 &&
             sum.storage().use_count() == 1) {
    sum.add_(term);
  } else {
    sum = sum.add(term);
  }
}

Tensors Apply(autograd::Node& function, Tensors gradients) {
  for (const auto& hook : function.pre_hooks()) gradients = (*hook)(gradients);
  function.will_release_variables();
  Tensors results = function(std::move(gradients));
  autograd::validate_outputs(function.next_edges(), results,
                             [](const std::string& message) { return message; });
  return results;
}

// One backward pass. Of the functions whose gradients are complete, the latest recorded runs next.
class BackwardPass {
 public:
  explicit BackwardPass(const autograd::edge_list& roots) {
    std::vector<const autograd::edge_list*> unvisited = {&roots};
    while (!unvisited.empty()) {
      const autograd::edge_list& edges = *unvisited.back();
      unvisited.pop_back();
      for (const autograd::Edge& edge : edges) {
        if (edge.is_valid() && waiting_[edge.function.get()].missing++ == 0) {
          unvisited.push_back(&edge.function->next_edges());
        }
      }
    }
  }

  void Send(const autograd::edge_list& edges, Tensors gradients) {
    for (size_t i = 0; i < edges.size(); ++i) {
      autograd::Node* function = edges[i].function.get();
      if (function == nullptr) continue;
      Waiting& waiting = waiting_.at(function);
      waiting.gradients.resize(function->num_inputs());
      Accumulate(waiting.gradients[edges[i].input_nr], std::move(gradients[i]));
      if (--waiting.missing == 0) ready_.push(function);
    }
  }

  void Run(absl::FunctionRef<void(std::optional<uint64_t>)> before) {
    constexpr uint64_t kLeaf = std::numeric_limits<uint64_t>::max();
    while (!ready_.empty()) {
      autograd::Node& function = *ready_.top();
      ready_.pop();
      before(function.sequence_nr() == kLeaf ? std::nullopt
                                             : std::optional(function.sequence_nr()));
      Tensors results = Apply(function, std::move(waiting_.at(&function).gradients));
      function.release_variables();
      Send(function.next_edges(), std::move(results));
    }
  }

 private:
  struct Waiting {
    int missing = 0;
    Tensors gradients;
  };
  struct IsEarlier {
    bool operator()(const autograd::Node* a, const autograd::Node* b) const {
      return a->sequence_nr() < b->sequence_nr();
    }
  };

  absl::flat_hash_map<autograd::Node*, Waiting> waiting_;
  std::priority_queue<autograd::Node*, std::vector<autograd::Node*>, IsEarlier> ready_;
};

autograd::edge_list GradientEdges(absl::Span<const at::Tensor> tensors) {
  autograd::edge_list edges;
  for (const at::Tensor& tensor : tensors) edges.push_back(autograd::impl::gradient_edge(tensor));
  return edges;
}

}  // namespace

uint64_t NextSequenceNumber() { return at::sequence_number::peek(); }

absl::Status RunBackward(absl::Span<const at::Tensor> outputs,
                         absl::Span<const at::Tensor> gradients,
                         absl::FunctionRef<void(std::optional<uint64_t>)> before) {
  return Catch([&] {
    const autograd::edge_list roots = GradientEdges(outputs);
    const c10::NoGradGuard no_grad;
    BackwardPass pass(roots);
    pass.Send(roots, Tensors(gradients.begin(), gradients.end()));
    pass.Run(before);
  });
}

Tensors RecordFunction(absl::Span<const at::Tensor> inputs, absl::Span<const at::Tensor> outputs,
                       std::function<Tensors(Tensors)> backward) {
  // An edge's pointer is of another type in older versions of LibTorch.
  using Pointer = decltype(autograd::Edge::function);
  auto owned = std::make_unique<CustomFunction>(GradientEdges(inputs), std::move(backward));
  const Pointer function(std::unique_ptr<autograd::Node>(std::move(owned)));
  Tensors results;
  for (const at::Tensor& output : outputs) {
    autograd::create_gradient_edge(results.emplace_back(output.detach()), function);
  }
  return results;
}

void BeforeBackwardOf(const at::Tensor& tensor, std::function<void()> hook) {
  autograd::impl::gradient_edge(tensor).function->add_pre_hook(
      std::make_unique<PreHook>(std::move(hook)));
}

void AfterAccumulating(const at::Tensor& leaf, std::function<void(at::Tensor&)> hook) {
  autograd::impl::set_post_acc_grad_hooks(leaf,
                                          std::make_unique<AccumulationHook>(std::move(hook)));
}

SavedTensorHooks::SavedTensorHooks(Pack pack)
    : pack_(std::move(pack)), outer_(std::exchange(current_pack, &pack_)) {
  autograd::set_default_engine_stub(GetHookedEngine);
}

SavedTensorHooks::~SavedTensorHooks() { current_pack = outer_; }

SavedTensorHooks::Pack SavedTensorHooks::Current() {
  return current_pack == nullptr ? Keep : *current_pack;
}

SavedTensorHooks::Unpack SavedTensorHooks::Keep(const at::Tensor& tensor) {
  // The tensor itself may own the function that saves it, which would be a cycle.
  return [data = tensor.tensor_data(), version = tensor._version()] {
    TORCH_CHECK(data._version() == version, "a tensor that it saved was then changed in place");
    return data;
  };
}

}  // namespace meshplan
