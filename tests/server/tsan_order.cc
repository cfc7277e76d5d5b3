// gRPC and Abseil are not instrumented, so ThreadSanitizer does not see the order that they
// guarantee. These stand in front of their functions, and state that order.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "grpc/grpc.h"
#include "grpc/impl/call.h"

namespace {

char started, ended;

// The library's function that the caller stands in front of.
template <typename Function>
[[gnu::noinline]] Function* Real() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

}  // namespace

void absl::Mutex::lock() {
  static auto* const real = Real<void(Mutex*)>();
  real(this);
  __tsan_acquire(this);
}

void absl::Mutex::unlock() {
  static auto* const real = Real<void(Mutex*)>();
  __tsan_release(this);
  real(this);
}

void absl::status_internal::StatusRep::Unref() const {
  if (ref_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
}

// A server starts before its calls, and they end before it is destroyed.
void grpc_server_start(grpc_server* server) {
  static auto* const real = Real<decltype(grpc_server_start)>();
  __tsan_release(&started);
  real(server);
}

void grpc_call_ref(grpc_call* call) {
  static auto* const real = Real<decltype(grpc_call_ref)>();
  __tsan_acquire(&started);
  real(call);
}

void grpc_metadata_array_init(grpc_metadata_array* array) {  // It comes before the gate.
  __tsan_acquire(&started);
  *array = {};
}

void grpc_call_unref(grpc_call* call) {
  static auto* const real = Real<decltype(grpc_call_unref)>();
  __tsan_release(&ended);
  real(call);
}

void grpc_server_destroy(grpc_server* server) {
  static auto* const real = Real<decltype(grpc_server_destroy)>();
  real(server);
  __tsan_acquire(&ended);
}

// A call's operation starts before its callback.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const real = Real<decltype(grpc_call_start_batch)>();
  __tsan_release(call);
  return real(call, ops, nops, tag, reserved);
}

void grpc_call_run_cq_cb(const grpc_call* call, absl::AnyInvocable<void()>&& cb) {
  static auto* const real = Real<decltype(grpc_call_run_cq_cb)>();
  __tsan_acquire(const_cast<grpc_call*>(call));
  real(call, std::move(cb));
}
