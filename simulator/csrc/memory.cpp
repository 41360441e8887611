#include "memory.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <deque>

namespace sim {
namespace {

constexpr size_t kCapacity = size_t{8} << 30;  // reported, and not enforced
constexpr size_t kGranule = 512;  // as in CUDA's allocator
constexpr int kPoison = 0xff;     // NaN in every floating-point format

struct Pool {
  std::map<size_t, std::vector<Block*>> free_by_size;
  // For each stream, its last access to any block that was freed into this pool. A GPU's allocator
  // splits and merges blocks, so the next allocation of any size may get that memory.
  std::map<StreamKey, Access> last_accesses;
};

auto& pools = *new std::map<PoolKey, Pool>;
// For each stream, the freed blocks that were recorded on it, with its clock when they were freed.
auto& held_back = *new std::map<StreamKey, std::deque<std::pair<Clock, Block*>>>;
thread_local uint64_t allocating_group = 0;
// As on a GPU, a tensor knows only its address, which lets torch mark its memory as copy-on-write.
auto& device_blocks = *new std::map<const void*, Block*>;
auto& pinned_blocks = *new std::map<const char*, Block*>;
uint64_t buffers_named = 0;

std::string describe(const Label& label) {
  return c10::str(label.pinned ? "pinned buffer " : "buffer ", label.serial, " (", label.dtype,
                  c10::IntArrayRef(label.shape), ", first used by ", label.first_use, ")");
}

std::string describe(const Access& access) {
  return c10::str(access.operation, access.writes ? " wrote" : " read", " on ",
                  timeline.streams[access.moment.stream].name);
}

Block* pinned_block_at(const void* address) {
  auto* byte = static_cast<const char*>(address);
  auto after = pinned_blocks.upper_bound(byte);
  if (after == pinned_blocks.begin()) return nullptr;
  Block* block = std::prev(after)->second;
  return byte < block->data() + block->size ? block : nullptr;
}

// Null for empty tensors, and for host memory that is not pinned.
Block* block_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python) ||
      !tensor.numel()) {
    return nullptr;
  }
  const auto& memory = tensor.storage().data_ptr();
  if (tensor.is_privateuseone()) return memory ? device_blocks.at(memory.get()) : nullptr;
  return tensor.is_cpu() ? pinned_block_at(memory.get()) : nullptr;
}

std::pair<size_t, size_t> extent(const at::Tensor& tensor, const Block& block) {
  size_t begin = static_cast<const char*>(tensor.const_data_ptr()) - block.data(), last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {begin, begin + (last + 1) * tensor.itemsize()};
}

// What is wrong with an access that has `clock` behind it, if anything.
std::optional<std::string> race(const Block& block, const at::Tensor& tensor, bool writes,
                                const Clock& clock, std::string_view name, std::string_view where) {
  auto [begin, end] = extent(tensor, block);
  auto accuse = [&] {
    return c10::str("Race: ", name, writes ? " writes " : " reads ", describe(*block.label), " on ", where);
  };
  for (const Access& earlier : block.accesses) {
    bool overlaps = earlier.begin < end && begin < earlier.end;
    if (overlaps && (writes || earlier.writes) && !clock.covers(earlier.moment)) {
      return c10::str(accuse(), ", with no ordering after what ", describe(earlier), ".");
    }
  }
  for (const Access& earlier : block.inherited) {
    if (writes && !clock.covers(earlier.moment)) {
      return c10::str(accuse(), ". Its memory may be that of ", describe(*earlier.buffer),
                      ", which was freed with no ordering after what ", describe(earlier), ".");
    }
  }
  return std::nullopt;
}

// The host's own kernels are seen through the profiler's hook, which must not throw.
std::unique_ptr<at::ObserverContext> check_host_kernel(const at::RecordFunction& call) {
  // `tolist` and `numpy` read memory directly, just after they call this.
  static const std::set<std::string_view> also_read{"aten::resolve_neg", "aten::copy_"};
  static const std::set<std::string_view> metadata_only{"aten::is_pinned", "aten::resize_", "aten::set_"};
  if (Lock lock; pinned_blocks.empty()) return nullptr;
  auto name = call.operator_name();
  if (!name || metadata_only.count(name->name)) return nullptr;
  auto op = c10::Dispatcher::singleton().findSchema(*name);
  bool listed = also_read.count(name->name);
  if (!op || !(listed || op->hasKernelForDispatchKey(c10::DispatchKey::CPU))) return nullptr;

  std::vector<std::pair<at::Tensor, bool>> touched;
  const auto& formals = op->schema().arguments();
  // A boxed call shows its whole stack, on which torch.func keeps more than the arguments.
  auto inputs = call.inputs().slice(call.inputs().size() - std::min(call.inputs().size(), formals.size()));
  for (size_t index = 0; index < inputs.size(); ++index) {
    const auto* alias = formals[index].alias_info();
    const auto& value = inputs[index];
    bool writes = alias && alias->isWrite();
    if (alias && !writes && !listed) continue;  // it is only viewed
    if (value.isTensor()) touched.emplace_back(value.toTensor(), writes);
    if (value.isTensorList()) {
      for (const at::Tensor& tensor : value.toTensorVector()) touched.emplace_back(tensor, writes);
    }
  }
  for (const auto& [tensor, writes] : touched) {
    if (tensor.defined() && !tensor.is_cpu()) return nullptr;  // a copy, which is the device's work
  }
  Lock lock;
  for (const auto& [tensor, writes] : touched) {
    if (Block* block = block_of(tensor)) {
      if (auto found = race(*block, tensor, writes, timeline.host, name->name, "the host")) {
        log_finding(*found);
        block->accesses.clear();
      }
    }
  }
  return nullptr;
}

void watch_host_kernels() {
  [[maybe_unused]] static auto handle = at::addGlobalCallback(
      at::RecordFunctionCallback(check_host_kernel).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

Bytes new_bytes(size_t size) { return {static_cast<char*>(c10::alloc_cpu(size)), c10::free_cpu}; }

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device = current_device();
    if (!nbytes) return {nullptr, nullptr, release, device};
    Lock lock;
    size_t size = (nbytes + kGranule - 1) / kGranule * kGranule;
    PoolKey key{key_of(current_stream(device.index())), allocating_group};
    Pool& pool = pools[key];
    take_back_held_blocks();
    auto& free = pool.free_by_size[size];
    if (free.empty()) {
      free.push_back(new Block{new_bytes(size), size});
      reserved(device.index()).increase(size);
    }
    Block* block = free.back();
    free.pop_back();
    // On a GPU a transfer and the new tensor take turns. Here the poison would come too early.
    bool in_transfer = block->bytes.use_count() > 1;
    *block = Block{in_transfer ? new_bytes(size) : block->bytes, size, key};
    for (const auto& [_, access] : pool.last_accesses) {
      if (!timeline.host.covers(access.moment)) block->inherited.push_back(access);
    }
    std::memset(block->data(), kPoison, size);
    allocated(device.index()).increase(size);
    device_blocks[block->data()] = block;
    return {block->data(), block->data(), release, device};
  }

  // Like CUDA's, it ignores memory that has another deleter, as copy-on-write memory does.
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    Lock lock;
    Block* block = memory && memory.get_deleter() == release ? device_blocks.at(memory.get()) : nullptr;
    if (block && key_of(stream) != block->pool->stream) block->recorded.insert(key_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = allocated(device);
    stats.reserved_bytes[0] = reserved(device);
    return stats;
  }

  // Free and total.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Lock lock;
    return {kCapacity - std::min<size_t>(reserved(device).current, kCapacity), kCapacity};
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock;
    allocated(device).reset_peak();
    reserved(device).reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    Lock lock;
    allocated(device).reset_accumulated();
    reserved(device).reset_accumulated();
  }

  void emptyCache(c10::MempoolId_t) override {
    Lock lock;
    take_back_held_blocks();
    for (auto& [key, pool] : pools) {
      for (auto& [size, blocks] : std::exchange(pool.free_by_size, {})) {
        reserved(timeline.streams[key.stream].device).decrease(size * blocks.size());
        for (Block* block : blocks) delete block;
      }
    }
  }

  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }

 private:
  static c10::CachingAllocator::Stat& allocated(c10::DeviceIndex device) {
    static c10::CachingAllocator::Stat by_device[kDevices];
    return by_device[device];
  }

  static c10::CachingAllocator::Stat& reserved(c10::DeviceIndex device) {
    static c10::CachingAllocator::Stat by_device[kDevices];
    return by_device[device];
  }

  // The host may be any way ahead of the device, so only what it has waited for counts as done.
  static void take_back_held_blocks() {
    for (auto& [stream, blocks] : held_back) {
      for (; !blocks.empty() && timeline.host.covers(blocks.front().first); blocks.pop_front()) {
        Block* block = blocks.front().second;
        block->recorded.erase(stream);
        if (block->recorded.empty()) pools[*block->pool].free_by_size[block->size].push_back(block);
      }
    }
  }

  static void release(void* context) {
    if (!context) return;
    Lock lock;
    Block* block = device_blocks.extract(context).mapped();
    Pool& pool = pools[*block->pool];
    for (const Access& access : block->accesses) {
      // The allocator holds a block back until its recorded streams have come as far as now.
      auto protects = [&](StreamKey stream) { return timeline.before(stream).covers(access.moment); };
      if (std::any_of(block->recorded.begin(), block->recorded.end(), protects)) continue;
      Access& last = pool.last_accesses.try_emplace(access.moment.stream, access).first->second;
      if (last.moment.tick < access.moment.tick) last = access;
    }
    allocated(timeline.streams[block->pool->stream].device).decrease(block->size);
    for (StreamKey stream : block->recorded) held_back[stream].emplace_back(timeline.before(stream), block);
    if (block->recorded.empty()) pool.free_by_size[block->size].push_back(block);
  }
};

// Torch's keeps a freed block until the copies on it are done, so reuse cannot race.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    if (!nbytes) return {nullptr, nullptr, release, c10::kCPU};
    watch_host_kernels();
    Lock lock;
    auto* block = new Block{new_bytes(nbytes), nbytes};
    std::memset(block->data(), kPoison, nbytes);
    pinned_blocks[block->data()] = block;
    return {block->data(), block, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }

 private:
  static void release(void* context) {
    if (!context) return;
    Lock lock;
    auto* block = static_cast<Block*>(context);
    pinned_blocks.erase(block->data());
    delete block;
  }
};

}  // namespace

Kernel::Kernel(const c10::Stream& stream, std::string_view name)
    : moment_(timeline.before(key_of(stream)).advance(key_of(stream))), name_(name) {}

void Kernel::touch(const at::Tensor& tensor, bool writes) {
  Block* block = block_of(tensor);
  // A GPU's kernel asks for the address so, which ends copy-on-write.
  if (block && writes) tensor.storage().mutable_data_ptr();
  const auto& queue = timeline.streams[moment_.stream];
  if (!block) {
    if (tensor.defined() && tensor.is_privateuseone() && tensor.numel()) {
      report(c10::str(name_, " on ", queue.name, " uses a tensor whose storage was freed."));
    }
    return;
  }
  if (!block->label) {
    block->label = std::make_shared<Label>(
        Label{++buffers_named, !block->pool, name_, tensor.scalar_type(), c10::DimVector(tensor.sizes())});
  }
  if (auto found = race(*block, tensor, writes, queue.clock, name_, queue.name)) report(*found);

  auto [begin, end] = extent(tensor, *block);
  // Whatever would race with one of these races with the new access too.
  auto superseded = [&, begin = begin, end = end](const Access& earlier) {
    bool inside = begin <= earlier.begin && earlier.end <= end && (writes || !earlier.writes);
    return inside ? queue.clock.covers(earlier.moment) : timeline.host.covers(earlier.moment);
  };
  auto& accesses = block->accesses;
  accesses.erase(std::remove_if(accesses.begin(), accesses.end(), superseded), accesses.end());
  accesses.push_back({moment_, writes, begin, end, name_, block->label});
}

c10::DeviceAllocator& device_allocator() {
  static auto& allocator = *new CachingAllocator;
  return allocator;
}

c10::Allocator& pinned_allocator() {
  static auto& allocator = *new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  Lock lock;
  return pinned_block_at(address);
}

namespace {

at::Tensor bytes_of(const c10::Storage& storage, int64_t count) {
  auto bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return bytes;
}

}  // namespace

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  c10::DeviceGuard guard(storage.device());
  c10::Storage fresh(c10::Storage::use_byte_size_t{}, nbytes, &device_allocator(), true);
  if (size_t kept = std::min(nbytes, storage.nbytes())) {
    c10::Stream stream = current_stream(storage.device().index());
    finish_transfers(clock_of(stream));
    Kernel kernel(stream, "aten::resize_");
    kernel.reads(bytes_of(storage, kept));
    kernel.writes(bytes_of(fresh, kept));
    std::memcpy(fresh.mutable_data(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(fresh.set_data_ptr(device_allocator().allocate(0)));
  storage.set_nbytes(nbytes);
}

at::Tensor host_alias(const at::Tensor& tensor) {
  const auto& storage = tensor.storage();
  c10::Storage borrowed(c10::Storage::use_byte_size_t{}, storage.nbytes(),
                        c10::DataPtr(const_cast<void*>(storage.data()), c10::kCPU));
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(borrowed), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Bytes share_bytes(const at::Tensor& tensor) {
  Lock lock;
  Block* block = block_of(tensor);
  return block ? block->bytes : nullptr;
}

at::Tensor allocate_for_group(uint64_t group, int64_t numel, const at::TensorOptions& options) {
  allocating_group = group;
  auto restore = c10::make_scope_exit([] { allocating_group = 0; });
  return at::empty({numel}, options);
}

bool is_from_group_allocator(const at::Tensor& tensor) {
  Lock lock;
  Block* block = block_of(tensor);
  return block && block->pool && block->pool->group;
}

}  // namespace sim
