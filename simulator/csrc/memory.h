// The allocators, and the race checker that watches their blocks.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string_view>

#include "ordering.h"

namespace sim {

// How a finding names a buffer: by the first tensor that was seen on it.
struct Label {
  uint64_t serial;
  bool pinned;
  std::string_view first_use;
  c10::ScalarType dtype;
  c10::DimVector shape;
};

struct Access {
  Moment moment;
  bool writes;
  size_t begin, end;  // in bytes; the gaps of a strided tensor count too
  std::string_view operation;
  std::shared_ptr<const Label> buffer;
};

// The host memory behind a block. A transfer shares it until it has ended.
using Bytes = std::shared_ptr<char>;

// Freed blocks are used again only within their pool.
struct PoolKey {
  StreamKey stream;    // that they were allocated on
  uint64_t group = 0;  // the communicator whose allocator gave them, if any

  bool operator<(const PoolKey& other) const { return std::tie(stream, group) < std::tie(other.stream, other.group); }
};

struct Block {
  Bytes bytes;
  size_t size;
  std::optional<PoolKey> pool;  // none if pinned
  std::shared_ptr<const Label> label;
  std::vector<Access> accesses;
  std::vector<Access> inherited;  // to freed buffers whose memory this may be
  std::set<StreamKey> recorded;   // other streams, by `record_stream`

  char* data() const { return bytes.get(); }
};

// One piece of work on a stream. Telling it of a tensor checks that tensor for races.
class Kernel {
 public:
  // `name` must outlive every buffer.
  Kernel(const c10::Stream& stream, std::string_view name);
  void reads(const at::Tensor& tensor) { touch(tensor, false); }
  void writes(const at::Tensor& tensor) { touch(tensor, true); }

 private:
  void touch(const at::Tensor& tensor, bool writes);

  Lock lock_;
  Moment moment_;
  std::string_view name_;
};

c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);
void resize_storage(const c10::Storage& storage, size_t nbytes);

// A CPU tensor on the same memory, which the checker does not see. It does not own that memory.
at::Tensor host_alias(const at::Tensor& tensor);

// Keeps what a `host_alias` points to, without keeping the block from the allocator.
Bytes share_bytes(const at::Tensor& tensor);

at::Tensor allocate_for_group(uint64_t group, int64_t numel, const at::TensorOptions& options);
bool is_from_group_allocator(const at::Tensor& tensor);

}  // namespace sim
