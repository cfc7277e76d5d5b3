#include <c10/core/GradMode.h>

#include <algorithm>

#include "core/base/checked.h"
#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

constexpr int64_t kLstmGates = 4, kGruGates = 3;

// oneDNN pads a row to whole cache lines, and by one more where its length would be a multiple
// of 256.
int64_t PaddedRowBytes(int64_t width, int64_t element_size) {
  constexpr int64_t kLine = 64;
  const int64_t bytes = RoundUp(CheckedProduct(width, element_size), kLine);
  return bytes / element_size % 256 == 0 ? bytes + kLine : bytes;
}

// What oneDNN keeps of an LSTM layer for backward: seven arrays, each on pages of its own.
int64_t LstmWorkspaceBytes(const at::Tensor& input, int64_t hidden) {
  constexpr int64_t kPage = 4096, kFloat = sizeof(float);
  const int64_t steps = input.size(0), batch = input.size(1), element = input.element_size();
  const int64_t widest = std::max(input.size(2), hidden);
  const auto by_step = [&](int64_t row) {
    return RoundUp(CheckedProduct(steps, batch, row), kPage);
  };
  // A state is kept for the layer below and for the step before, too.
  const auto state = [&](int64_t row) {
    return RoundUp(CheckedProduct(2, CheckedSum(steps, 1), batch, row), kPage);
  };
  const int64_t gradient = state(PaddedRowBytes(widest, kFloat));
  return CheckedSum(by_step(PaddedRowBytes(CheckedProduct(kLstmGates, hidden), element)),
                    by_step(PaddedRowBytes(hidden, element)),
                    state(PaddedRowBytes(widest, element)), state(CheckedProduct(hidden, element)),
                    gradient, gradient, state(CheckedProduct(hidden, kFloat)));
}

// The CPU's kernel for one layer and direction, over a whole sequence.
Returned LstmLayer(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input"), hx = call.Tensor("hx_"), cx = call.Tensor("cx_");
  const int64_t hidden = call.Int("hidden_size"), rows = CheckedProduct(kLstmGates, hidden);
  TORCH_CHECK(input.dim() == 3 && call.Tensor("weight0").sizes().equals({rows, input.size(2)}) &&
                  call.Tensor("weight1").sizes().equals({rows, hidden}),
              "input ", input.sizes(), " and the weights do not match");
  const bool keeps = c10::GradMode::is_enabled();
  return {input.new_empty({input.size(0), input.size(1), hidden}), Contiguous(hx), Contiguous(cx),
          keeps ? input.new_empty({LstmWorkspaceBytes(input, hidden)}, at::kByte) : at::Tensor()};
}

Returned LstmLayerBackward(const KernelCall& call) {
  const auto gradient = [&](std::string_view name) {
    return call.Tensor(name).new_empty(call.Tensor(name).sizes(), at::kFloat);
  };
  const at::Tensor weight = call.Tensor("weight1");
  const at::Tensor bias = weight.new_empty({weight.size(0)}, at::kFloat);
  return {gradient("input"), gradient("weight1"), gradient("weight2"), bias, bias,
          gradient("hx_"),   gradient("cx_tmp")};
}

// The state of one of CUDA's cells, which are handed the two products of a step.
at::Tensor CellState(const KernelCall& call, std::string_view name, int64_t gates) {
  const at::Tensor state = call.Tensor(name), input = call.Tensor("input_gates");
  TORCH_CHECK(state.dim() == 2 && input.sizes() == call.Tensor("hidden_gates").sizes() &&
                  input.sizes().equals({state.size(0), CheckedProduct(gates, state.size(1))}),
              "the gates ", input.sizes(), " and the state ", state.sizes(), " do not match");
  return state;
}

at::Tensor Widened(const at::Tensor& state, int64_t times) {
  return state.new_empty({state.size(0), CheckedProduct(times, state.size(1))});
}

at::Tensor BiasGradient(const KernelCall& call, const at::Tensor& gates) {
  return call.Bool("has_bias") ? gates.new_empty({gates.size(1)}) : at::Tensor();
}

Returned LstmCell(const KernelCall& call) {
  const at::Tensor state = CellState(call, "cx", kLstmGates);
  return {Widened(state, 1), Widened(state, 1), Widened(state, kLstmGates)};
}

Returned LstmCellBackward(const KernelCall& call) {
  const at::Tensor state = call.Tensor("cx"), gates = Widened(state, kLstmGates);
  return {gates, Widened(state, 1), BiasGradient(call, gates)};
}

// It keeps its gates, the old state and that state's product.
Returned GruCell(const KernelCall& call) {
  const at::Tensor state = CellState(call, "hx", kGruGates);
  return {Widened(state, 1), Widened(state, kGruGates + 2)};
}

Returned GruCellBackward(const KernelCall& call) {
  const at::Tensor state = call.Tensor("grad_hy"), gates = Widened(state, kGruGates);
  return {gates, Widened(state, kGruGates), Widened(state, 1), BiasGradient(call, gates),
          BiasGradient(call, gates)};
}

}  // namespace

std::vector<MetaKernel> RecurrentKernels() {
  return {
      {"aten::mkldnn_rnn_layer", LstmLayer},
      {"aten::mkldnn_rnn_layer_backward", LstmLayerBackward},
      {"aten::_thnn_fused_lstm_cell", LstmCell},
      {"aten::_thnn_fused_lstm_cell_backward_impl", LstmCellBackward},
      {"aten::_thnn_fused_gru_cell", GruCell},
      {"aten::_thnn_fused_gru_cell_backward", GruCellBackward},
  };
}

}  // namespace meshplan
