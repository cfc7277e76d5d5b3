#include "core/torch/fake/collective.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "core/torch/ops/autograd.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// As the client's `_contiguous`.
at::Tensor MadeContiguous(const at::Tensor& x) {
  const auto is_aligned = [&](int64_t count) { return count * x.element_size() % 16 == 0; };
  if (!x.is_cuda() || x.is_contiguous() || x.stride(-1) != 1 || !is_aligned(x.size(-1)) ||
      !is_aligned(x.storage_offset()) ||
      !std::ranges::all_of(x.strides().slice(0, x.dim() - 1), is_aligned)) {
    return x.contiguous();
  }
  return x.view(at::kComplexDouble).contiguous().view(x.scalar_type());
}

// A collective between its start and its finish.
struct Flight {
  at::Tensor sent, received;
  std::optional<int64_t> ticket;
};

// One direction of a collective.
struct Change {
  CollectiveKind kind;
  Axes axes;
  int64_t size;
  Split source, target;
  bool is_uneven, overlaps;
  std::optional<RoutedTokens> routed;

  // A view with the device first, and the split dimension as (blocks, rest).
  at::Tensor Parts(const at::Tensor& whole, const Split& split) const {
    return whole.unflatten(split.dim, {split.blocks, size, -1}).movedim(split.dim + 1, 0);
  }

  // The whole tensor, from the devices' local ones stacked.
  at::Tensor Join(const at::Tensor& parts) const {
    const at::Tensor blocks = parts.unflatten(source.dim + 1, {source.blocks, -1});
    return MadeContiguous(blocks.movedim(0, source.dim + 1)).flatten(source.dim, source.dim + 2);
  }

  at::DimVector WholeShape(const at::Tensor& x) const {
    at::DimVector shape(x.sizes());
    shape[source.dim] *= size;
    return shape;
  }

  Flight Buffers(const at::Tensor& x, FakeDevice& device) const {
    constexpr auto kContiguous = at::MemoryFormat::Contiguous;
    switch (kind) {
      case CollectiveKind::kIdentity:
        return {{}, x.view_as(x)};
      case CollectiveKind::kSlice:
        return {{}, Parts(x, target)[0].clone(kContiguous).flatten(target.dim, target.dim + 1)};
      case CollectiveKind::kPad: {
        const at::Tensor padded = x.new_zeros(WholeShape(x)), own = Parts(padded, source)[0];
        own.copy_(x.view(own.sizes()));
        return {{}, padded};
      }
      case CollectiveKind::kOmit:
        return {{}, x.new_zeros({}).expand(WholeShape(x))};
      case CollectiveKind::kMask:
      case CollectiveKind::kAllReduce:
        return {{}, x.clone(kContiguous)};
      case CollectiveKind::kAllGather: {
        at::DimVector shape(x.sizes());
        shape.insert(shape.begin(), size);
        const at::Tensor parts = x.new_empty(shape);
        return {MadeContiguous(x), parts};
      }
      case CollectiveKind::kReduceScatter: {
        const at::Tensor sent = MadeContiguous(Parts(x, target));
        return {sent, x.new_empty(sent.sizes().slice(1)).flatten(target.dim, target.dim + 1)};
      }
      case CollectiveKind::kAllToAll: {
        const at::Tensor sent = MadeContiguous(Parts(x, target));
        return {sent, x.new_empty(sent.sizes())};
      }
      case CollectiveKind::kMirror:
      case CollectiveKind::kShift:
      case CollectiveKind::kFromHost:
        return {x.contiguous(), x.new_empty(x.sizes())};
      case CollectiveKind::kToHost:
        return {x.contiguous(), device.Uncounted({TypeOf(x).dtype, TypeOf(x).shape})};
    }
    TORCH_CHECK(false, "unknown kind of collective");
  }

  Flight Start(const at::Tensor& x, FakeDevice& device) const {
    const c10::NoGradGuard no_grad;
    Flight flight = Buffers(x, device);
    Work* const work = device.work();
    if (work == nullptr || !(Communicates(kind) || ReachesHost(kind))) return flight;
    if (overlaps) flight.ticket = device.NewTicket();
    const int64_t bytes = std::max(x.numel(), flight.received.numel()) * x.element_size();
    work->transfers.push_back({kind, axes, bytes, work->kernels.size(), flight.ticket, routed});
    return flight;
  }

  at::Tensor Finish(Flight flight, FakeDevice& device) const {
    const c10::NoGradGuard no_grad;
    if (Work* const work = device.work(); work != nullptr && flight.ticket)
      work->waits.push_back({work->kernels.size(), *flight.ticket});
    flight.sent.reset();
    if (kind == CollectiveKind::kAllToAll)
      return Join(flight.received.flatten(target.dim + 1, target.dim + 2));
    return kind == CollectiveKind::kAllGather ? Join(flight.received) : flight.received;
  }

  at::Tensor Run(const at::Tensor& x, FakeDevice& device) const {
    // Uneven shares are filled to one length to be sent, and the filling is then taken out.
    const bool fills = is_uneven && Communicates(kind);
    at::Tensor filled = fills ? x.new_empty(x.sizes()) : at::Tensor();
    Flight flight = Start(x, device);
    at::Tensor result = Finish(std::exchange(flight, {}), device);
    filled.reset();
    if (fills) result.new_empty(result.sizes());
    return result;
  }
};

// Autograd has a function for the start and one for the finish. A tensor without elements links
// them, and the gradient travels between them as the value has.
Interpreter::Finish Overlapping(const Change& forward, const Change& backward,
                                const at::Tensor& input, bool has_gradient, FakeDevice& device) {
  const auto flight = std::make_shared<Flight>(forward.Start(input, device));
  const TensorType empty = {TypeOf(input).dtype, {0}};
  Tensors link;
  if (has_gradient) {
    link = RecordFunction({input}, {device.Uncounted(empty)}, [=, &device](const Tensors&) {
      return Tensors{backward.Finish(std::exchange(*flight, {}), device)};
    });
  }
  return [=, &device] {
    at::Tensor output = forward.Finish(std::exchange(*flight, {}), device);
    if (link.empty()) return output;
    const c10::AutoGradMode records(true);  // Its first reader may have no gradient.
    return RecordFunction(link, {output}, [flight, backward, empty, &device](Tensors gradients) {
      *flight = backward.Start(gradients[0], device);
      return Tensors{device.Uncounted(empty)};
    })[0];
  };
}

}  // namespace

Interpreter::Finish StartCollective(const Collective& collective, const at::Tensor& input,
                                    FakeDevice& device) {
  const auto& [axes, size, there, back, source, target, uneven, overlaps, routed] = collective;
  const Change forward = {there, axes, size, source, target, !uneven.empty(), overlaps, routed};
  const Change backward = {back, axes, size, target, source, !uneven.empty(), overlaps, routed};
  const bool has_gradient = input.requires_grad() && c10::GradMode::is_enabled();
  if (overlaps) return Overlapping(forward, backward, input, has_gradient, device);
  at::Tensor output = forward.Run(input, device);
  if (has_gradient) {
    output = RecordFunction({input}, {output}, [backward, &device](Tensors gradients) {
      return Tensors{backward.Run(gradients[0], device)};
    })[0];
  }
  return [output] { return output; };
}

}  // namespace meshplan
