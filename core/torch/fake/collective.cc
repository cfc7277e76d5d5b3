#include "core/torch/fake/collective.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <vector>

#include "core/torch/ops/autograd.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// One direction of a collective.
struct Change {
  CollectiveKind kind;
  int axis;
  int64_t size;
  Split source, target;
  bool is_uneven;

  // A view with the device first, and the split dimension as (blocks, rest).
  at::Tensor Parts(const at::Tensor& whole, const Split& split) const {
    return whole.unflatten(split.dim, {split.blocks, size, -1}).movedim(split.dim + 1, 0);
  }

  // The whole tensor, from the devices' local ones stacked.
  at::Tensor Join(const at::Tensor& parts) const {
    return parts.unflatten(source.dim + 1, {source.blocks, -1})
        .movedim(0, source.dim + 1)
        .flatten(source.dim, source.dim + 2);
  }

  at::Tensor Pad(const at::Tensor& x) const {
    at::DimVector shape(x.sizes());
    shape[source.dim] = x.size(source.dim) * size;
    const at::Tensor padded = x.new_zeros(shape);
    const at::Tensor own = Parts(padded, source)[0];
    own.copy_(x.view(own.sizes()));
    return padded;
  }

  at::Tensor Gather(const at::Tensor& x) const {
    at::DimVector shape(x.sizes());
    shape.insert(shape.begin(), size);
    const at::Tensor parts = x.new_empty(shape);
    x.contiguous();  // It lives only while it is sent.
    return Join(parts);
  }

  at::Tensor ReduceScatter(const at::Tensor& x) const {
    const at::Tensor sent = Parts(x, target).contiguous();
    return x.new_empty(sent.sizes().slice(1)).flatten(target.dim, target.dim + 1);
  }

  at::Tensor AllToAll(const at::Tensor& x) const {
    at::Tensor sent = Parts(x, target).contiguous();
    const at::Tensor received = x.new_empty(sent.sizes());
    sent.reset();
    return Join(received.flatten(target.dim + 1, target.dim + 2));
  }

  at::Tensor Compute(const at::Tensor& x) const {
    constexpr auto kContiguous = at::MemoryFormat::Contiguous;
    switch (kind) {
      case CollectiveKind::kIdentity:
        return x.view_as(x);
      case CollectiveKind::kSlice:
        return Parts(x, target)[0].clone(kContiguous).flatten(target.dim, target.dim + 1);
      case CollectiveKind::kPad:
        return Pad(x);
      case CollectiveKind::kMask:
      case CollectiveKind::kAllReduce:
        return x.clone(kContiguous);
      case CollectiveKind::kAllGather:
        return Gather(x);
      case CollectiveKind::kReduceScatter:
        return ReduceScatter(x);
      case CollectiveKind::kAllToAll:
        return AllToAll(x);
      case CollectiveKind::kMirror:
        return x.contiguous().new_empty(x.sizes());
    }
    TORCH_CHECK(false, "unknown kind of collective");
  }

  at::Tensor Run(const at::Tensor& x, FakeDevice& device) const {
    const c10::NoGradGuard no_grad;
    // Uneven shares are filled to one length to be sent, and the filling is then taken out.
    const bool fills = is_uneven && Communicates(kind);
    at::Tensor filled = fills ? x.new_empty(x.sizes()) : at::Tensor();
    at::Tensor result = Compute(x);
    filled.reset();
    if (fills) result.new_empty(result.sizes());
    if (Communicates(kind) && device.work() != nullptr) {
      const int64_t bytes = std::max(x.numel(), result.numel()) * x.element_size();
      device.work()->transfers.push_back({kind, axis, bytes});
    }
    return result;
  }
};

}  // namespace

at::Tensor RunCollective(const Collective& collective, const at::Tensor& input,
                         FakeDevice& device) {
  const auto& [axis, size, forward_kind, backward_kind, source, target, uneven] = collective;
  at::Tensor output =
      Change{forward_kind, axis, size, source, target, !uneven.empty()}.Run(input, device);
  if (!input.requires_grad() || !c10::GradMode::is_enabled()) return output;
  const Change backward = {backward_kind, axis, size, target, source, !uneven.empty()};
  return RecordFunction({input}, {output}, [backward, &device](Tensors gradients) {
    return std::vector{backward.Run(gradients[0], device)};
  })[0];
}

}  // namespace meshplan
