#include "core/torch/ops/own_operators.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/library.h>

#include <memory>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/base/call_once.h"
#include "absl/strings/str_cat.h"
#include "core/torch/ops/fused_attention.h"

namespace meshplan {
namespace {

constexpr std::string_view kDefinitions =
#include "own_operators.inc"
    ;

// LibTorch cannot ask for a mask that is aligned to the last key. It changes nothing that is saved.
constexpr std::string_view kAttentionFromLast = R"py(
def attention_from_last(q, k, v, dropout_p: float, scale: Optional[float], gqa: bool):
    return aten.scaled_dot_product_attention(q, k, v, None, dropout_p, scale=scale, enable_gqa=gqa)
)py";

constexpr std::string_view kMaskedAttentionArguments =
    "Tensor query, Tensor key, Tensor value, Tensor first, Tensor end, Tensor? keys, "
    "Tensor? groups, float? scale, bool is_causal, int window, int document_length";

// They are kernels of their own, of which the fake device has the types and the costs.
void DefineMaskedAttention(torch::Library& library, std::string_view overload,
                           std::string_view more_arguments) {
  const std::string arguments = absl::StrCat(kMaskedAttentionArguments, more_arguments);
  library.def(
      absl::StrCat("masked_attention", overload, "(", arguments, ") -> (Tensor, Tensor)").c_str());
  library.def(absl::StrCat("masked_attention_backward", overload,
                           "(Tensor grad_out, Tensor out, Tensor logsumexp, ", arguments,
                           ") -> (Tensor, Tensor, Tensor)")
                  .c_str());
}

// Its values and their scale. The client's come from the parameter's group, and are no more the
// segment's own than these views are.
std::tuple<at::Tensor, at::Tensor> GatheredFp8(const at::Tensor& weight) {
  const at::Tensor flat = weight.detach().flatten();
  return {flat.view(at::kFloat8_e4m3fn).narrow(0, 0, weight.numel()).view(weight.sizes()),
          flat.view(at::kFloat)[0]};
}

struct AtenResolver : torch::jit::Resolver {
  std::shared_ptr<torch::jit::SugaredValue> resolveValue(
      const std::string& name, torch::jit::GraphFunction& /*function*/,
      const torch::jit::SourceRange& /*place*/) override {
    if (name == "ValueError") return std::make_shared<torch::jit::ExceptionValue>(name);
    if (name.starts_with("fused_attention")) {
      return std::make_shared<torch::jit::BuiltinFunction>(
          c10::Symbol::fromQualString("meshplan::" + name), std::nullopt);
    }
    return name == "aten" ? std::make_shared<torch::jit::BuiltinModule>(name) : nullptr;
  }
};

// Runs a function's graph node by node, with no optimization that would change what it allocates.
class GraphKernel : public c10::OperatorKernel {
 public:
  explicit GraphKernel(const std::shared_ptr<torch::jit::Graph>& graph) : code_(graph, "") {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    torch::jit::InterpreterState(code_).run(*stack);
  }

 private:
  torch::jit::Code code_;
};

void Register() {
  FLAGS_torch_jit_enable_rethrow_caught_exception = true;  // Errors keep their own messages.
  static auto& unit = *new torch::jit::CompilationUnit();
  static auto& library =
      *new torch::Library(torch::Library::DEF, "meshplan", std::nullopt, __FILE__, __LINE__);
  DefineFusedAttention(library);
  const auto resolver = std::make_shared<AtenResolver>();
  const std::string source = absl::StrCat(kAttentionFromLast, kDefinitions);
  for (torch::jit::Function* function : unit.define({}, source, resolver, nullptr)) {
    if (function->name().starts_with('_') || function->name() == "attention_from_last") continue;
    const auto graph = torch::jit::toGraphFunction(*function).graph();
    torch::jit::Inline(*graph);
    library.def(function->getSchema().cloneWithName(function->name(), ""),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<GraphKernel>(graph)));
  }
  DefineMaskedAttention(library, "", "");
  DefineMaskedAttention(library, ".checked", ", str kernel");
  DefineMaskedAttention(library, ".scored", ", str formula, Tensor[] terms, Tensor[] tables");
  library.def("gathered_fp8(Tensor weight) -> (Tensor, Tensor)", GatheredFp8);
  // They have no kernels: a simulation follows the node's graph.
  library.def("compiled(Tensor[] operands) -> Tensor[]");
  library.def("for_chunks(Tensor[] rows, Tensor[] whole, int size) -> Tensor");
  library.def("tiled(Tensor[] rows, Tensor[] whole, int size) -> Tensor[]");
  library.def("later_rounds(Tensor lengths, Tensor[] operands, int room) -> (Tensor, Tensor)");
  library.def(
      "routed_experts(Tensor input, Tensor experts, Tensor gates, Tensor[] weights, "
      "str gating, bool has_first_bias, bool gates_result) -> Tensor");
  library.def("with_backward(Tensor[] values, Tensor[] sources, Tensor[] saved) -> Tensor[]");
}

}  // namespace

void RegisterOwnOperators() {
  static absl::once_flag once;
  absl::call_once(once, Register);
}

}  // namespace meshplan
