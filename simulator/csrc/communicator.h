// A backend with the rules of torch's ProcessGroupNCCL. A synchronous call runs on the current stream
// and an asynchronous one on the group's, all in their order of issue. Only a barrier holds up the host.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <atomic>

#include "transfer.h"

namespace sim {

struct User {
  std::thread::id thread;
  int calls = 0;
};

// For as long as a thread issues an operation or has a batch open.
class InUse {
 public:
  explicit InUse(User& user) : user_(user) {
    Lock lock;
    if (user_.calls && user_.thread != std::this_thread::get_id()) {
      report("Two threads use one communicator at once, so the order of its operations is left to chance.");
    }
    user_.thread = std::this_thread::get_id();
    ++user_.calls;
  }

  ~InUse() {
    Lock lock;
    --user_.calls;
  }

 private:
  User& user_;
};

// Of an asynchronous call. It keeps a collective's memory from the allocator until it is waited for,
// or failing that until the collective is done.
class Work final : public c10d::Work {
 public:
  Work(c10::Stream stream, std::vector<c10::Storage> kept, Tensors outputs, bool blocks_host)
      : stream_(stream),
        clock_(clock_of(stream)),
        kept_(std::move(kept)),
        outputs_(std::move(outputs)),
        blocks_host_(blocks_host) {}

  ~Work() override {
    for (auto& storage : kept_) device_allocator().recordStream(storage.data_ptr(), stream_);
  }

  // It orders the current stream and nothing else, and so knows of no failure.
  bool wait(std::chrono::milliseconds) override {
    if (!waited_.exchange(true) && blocks_host_) host_waits_for(clock_, "barrier");
    std::vector<c10::Storage> released;
    Lock lock;
    timeline.before(key_of(current_stream(stream_.device_index()))).join(clock_);
    released.swap(kept_);
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  Tensors result() override { return outputs_; }

  bool isCompleted() override {
    Lock lock;
    timeline.note_read_back("Work.is_completed");
    return timeline.poll(clock_);
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    waited_ = true;
    c10::StreamGuard guard(stream_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream_.device()});
    future->markCompleted(outputs_);
    return future;
  }

  bool was_waited_for() const { return waited_; }

 private:
  c10::Stream stream_;
  Clock clock_;
  std::vector<c10::Storage> kept_;
  Tensors outputs_;
  bool blocks_host_;
  std::atomic<bool> waited_ = false;
};

class Communicator final : public c10d::Backend {
 public:
  Communicator(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
      : Backend(gloo->getRank(), gloo->getSize()),
        options(c10::make_intrusive<Options>("simccl", timeout)),
        gloo_(std::move(gloo)),
        priority_(c10d::getCvarBool({"TORCH_NCCL_HIGH_PRIORITY"}, false) ? -1 : 0) {}

  const c10::intrusive_ptr<Options> options;

  const std::string getBackendName() const override { return options->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  bool supportsCoalescing() const override { return true; }
  void shutdown() override { finish_transfers(last_); }
  bool supportsTensorAlloc(c10::DeviceIndex) override { return true; }

  Tensor allocateTensor(long numel, at::TensorOptions tensor_options) override {
    TORCH_CHECK_VALUE(tensor_options.device().is_privateuseone(), "The group allocates only on the device");
    return allocate_for_group(serial_, numel, tensor_options);
  }

  void startCoalescing() override {
    TORCH_CHECK(!batching_, "a batch is already open on this communicator");
    batching_.emplace(user_);
  }

  WorkPtr endCoalescing() override {
    TORCH_CHECK(batching_, "no batch is open on this communicator");
    batching_.reset();
    if (batch_.empty()) return nullptr;
    return issue(std::exchange(batch_, {}), std::exchange(batch_is_async_, false));
  }

  WorkPtr send(Tensors& tensors, int peer, int) override { return submit({"send", "", tensors, {}, {}, peer}); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return submit({"recv", "", {}, tensors, {}, peer}); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    auto run = [op = opts.reduceOp, size = size_](Transfer& transfer, const Tensors& inputs, const Tensors& outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) reduce_into(transfer, outputs[i], Tensors(size, inputs[i]), op);
    };
    return submit({"all_reduce", describe(tensors, opts.reduceOp), tensors, tensors, run}, opts.asyncOp);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    bool root = rank_ == opts.rootRank;
    auto run = [op = opts.reduceOp, size = size_, root](Transfer& transfer, const Tensors& inputs, const Tensors& outputs) {
      Tensor total = root ? outputs[0] : inputs[0].clone();
      reduce_into(transfer, total, Tensors(size, inputs[0]), op);
    };
    return submit({"reduce", describe(tensors, opts.reduceOp), tensors, root ? tensors : Tensors(), run}, opts.asyncOp);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override {
    return allreduce(tensors, opts);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& pieces, Tensors& wholes,
                                          const c10d::ReduceScatterOptions& opts) override {
    check_pieces(pieces, wholes);
    auto run = [op = opts.reduceOp, size = size_](Transfer& transfer, const Tensors& inputs, const Tensors& outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) reduce_into(transfer, outputs[i], inputs[i].tensor_split(size), op);
    };
    return submit({"reduce_scatter", describe(pieces, opts.reduceOp), wholes, pieces, run}, opts.asyncOp);
  }

  WorkPtr _reduce_scatter_base(Tensor& piece, Tensor& whole, const c10d::ReduceScatterOptions& opts) override {
    Tensors pieces{piece}, wholes{whole};
    return reduce_scatter_tensor_coalesced(pieces, wholes, opts);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& wholes, Tensors& pieces,
                                          const c10d::AllgatherOptions& opts) override {
    check_pieces(pieces, wholes);
    auto run = [size = size_](Transfer& transfer, const Tensors& inputs, const Tensors& outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) transfer.all_to_all(Tensors(size, inputs[i]), outputs[i].tensor_split(size));
    };
    return submit({"all_gather", describe(pieces), pieces, wholes, run}, opts.asyncOp);
  }

  WorkPtr _allgather_base(Tensor& whole, Tensor& piece, const c10d::AllgatherOptions& opts) override {
    Tensors wholes{whole}, pieces{piece};
    return allgather_into_tensor_coalesced(wholes, pieces, opts);
  }

  WorkPtr allgather(std::vector<Tensors>& lists, Tensors& pieces, const c10d::AllgatherOptions& opts) override {
    return route("all_gather", describe(lists[0]), Tensors(size_, pieces[0].contiguous()), lists[0], opts.asyncOp);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    Tensors outgoing(rank_ == opts.rootRank ? size_ : 0, tensors[0]);
    return route("broadcast", describe(tensors, opts.rootRank), outgoing, only(opts.rootRank, tensors[0]), opts.asyncOp);
  }

  WorkPtr gather(std::vector<Tensors>& lists, Tensors& pieces, const c10d::GatherOptions& opts) override {
    Tensors incoming = lists.empty() ? Tensors() : lists[0];
    return route("gather", describe(pieces, opts.rootRank), only(opts.rootRank, pieces[0]), incoming, opts.asyncOp);
  }

  WorkPtr scatter(Tensors& pieces, std::vector<Tensors>& lists, const c10d::ScatterOptions& opts) override {
    Tensors outgoing = lists.empty() ? Tensors() : lists[0];
    return route("scatter", describe(pieces, opts.rootRank), outgoing, only(opts.rootRank, pieces[0]), opts.asyncOp);
  }

  WorkPtr alltoall(Tensors& incoming, Tensors& outgoing, const c10d::AllToAllOptions& opts) override {
    return route("all_to_all", "", outgoing, incoming, opts.asyncOp);
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& opts) override {
    at::NoGradGuard no_grad;
    auto cut = [&](Tensor& t, auto& rows) { return rows.empty() ? t.tensor_split(size_) : t.split_with_sizes(rows); };
    return route("all_to_all", "", cut(input, input_rows), cut(output, output_rows), opts.asyncOp);
  }

  WorkPtr barrier(const c10d::BarrierOptions& opts) override {
    WorkPtr work = submit({"barrier", "", {}, {}, [](auto&...) {}}, opts.asyncOp);
    if (!opts.asyncOp) host_waits_for(clock_of(current_stream(last_device_.value_or(-1))), "barrier");
    return work;
  }

 private:
  static std::string describe(const Tensors& tensors, int64_t option = 0) {
    std::string text;
    for (const Tensor& tensor : tensors) text += c10::str(" ", tensor.scalar_type(), "[", tensor.numel(), "]");
    return option ? c10::str(text, " with option ", option) : text;
  }

  static Tensors only(int64_t rank, const Tensor& tensor) {
    Tensors tensors(rank + 1);
    tensors[rank] = tensor;
    return tensors;
  }

  // In the tensors' own dtype, and round a ring that does not begin at the first rank.
  static void reduce_into(Transfer& transfer, const Tensor& result, const Tensors& outgoing, const c10d::ReduceOp& op) {
    using Op = c10d::ReduceOp;
    int64_t size = outgoing.size();
    Tensor terms = at::empty({size, result.numel()}, result.options());
    transfer.all_to_all(outgoing, terms.unbind());
    bool averages = op == Op::AVG;
    if (averages && terms.is_floating_point()) terms.mul_(1.0 / size);
    if (op == Op::PREMUL_SUM) terms.mul_(static_cast<c10d::NCCLPreMulSumSupplement&>(*op.supplement_).double_factor);
    Tensor total = terms[size - 1];
    for (int64_t rank = size - 2; rank >= 0; --rank) {
      if (op == Op::MAX) at::fmax_out(total, total, terms[rank]);  // NCCL drops a NaN too
      else if (op == Op::MIN) at::fmin_out(total, total, terms[rank]);
      else if (op == Op::PRODUCT) total.mul_(terms[rank]);
      else total.add_(terms[rank]);
    }
    result.copy_(averages && !terms.is_floating_point() ? total.div(size, "trunc") : total);
  }

  void check_pieces(const Tensors& pieces, const Tensors& wholes) const {
    for (size_t i = 0; i < pieces.size(); ++i) {
      TORCH_CHECK_TYPE(pieces[i].dtype() == wholes[i].dtype(), "input and output must have the same dtype");
      TORCH_CHECK_VALUE(pieces[i].numel() * size_ == wholes[i].numel(), "the whole must be world size times the piece");
    }
  }

  WorkPtr route(std::string_view name, std::string detail, Tensors outgoing, Tensors incoming, bool async) {
    auto run = [](Transfer& transfer, const Tensors& inputs, const Tensors& outputs) { transfer.all_to_all(inputs, outputs); };
    return submit({name, std::move(detail), std::move(outgoing), std::move(incoming), run}, async);
  }

  WorkPtr submit(Operation operation, bool async = true) {
    InUse in_use(user_);
    for (const Tensors* tensors : {&operation.inputs, &operation.outputs}) {
      for (const Tensor& tensor : *tensors) {
        if (!tensor.defined()) continue;
        TORCH_CHECK_VALUE(tensor.is_privateuseone() && !tensor.is_sparse(), "Tensors must be on the device and dense");
        TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      }
    }
    if (batching_) {
      batch_.push_back(std::move(operation));
      batch_is_async_ |= async;
      return nullptr;
    }
    bool alone = operation.peer.has_value();
    if (alone && lone_message_ && !lone_message_->was_waited_for()) {
      report("Unbatched: a send or receive was issued behind another, which holds up the communicator "
             "until a peer matches it. Use batch_isend_irecv.");
    }
    auto work = issue({std::move(operation)}, async);
    lone_message_ = alone ? work : nullptr;
    return work;
  }

  // A synchronous call has no work, and keeps none of its tensors.
  c10::intrusive_ptr<Work> issue(std::vector<Operation> operations, bool async) {
    at::RecordFunctionGuard unobserved(false);
    Lock lock;
    c10::Stream current = current_stream(device_for(operations));
    c10::Stream stream = async ? own_stream(current.device_index()) : current;
    StreamKey key = key_of(stream);
    timeline.before(key).join(timeline.before(key_of(current)));
    timeline.before(key).join(last_);
    std::vector<c10::Storage> kept;
    std::vector<Bytes> bytes;
    Tensors results;
    bool barrier = false;
    for (Operation& operation : operations) {
      barrier |= operation.name == "barrier";
      timeline.note_collective(operation.name, key);
      Kernel kernel(stream, operation.name);
      for (Tensors* tensors : {&operation.inputs, &operation.outputs}) {
        for (Tensor& tensor : *tensors) {
          if (!tensor.defined()) continue;
          if (tensors == &operation.inputs) kernel.reads(tensor);
          else kernel.writes(results.emplace_back(tensor));
          if (operation.peer) device_allocator().recordStream(tensor.storage().data_ptr(), stream);
          else kept.push_back(tensor.storage());
          bytes.push_back(share_bytes(tensor));
          tensor = host_alias(tensor);
          tensor.unsafeGetTensorImpl()->set_sizes_contiguous({tensor.numel()});
        }
      }
    }
    start(std::move(operations), std::move(bytes), stream);
    return async ? c10::make_intrusive<Work>(stream, std::move(kept), std::move(results), barrier) : nullptr;
  }

  void start(std::vector<Operation> operations, std::vector<Bytes> bytes, c10::Stream stream) {
    Clock& clock = timeline.before(key_of(stream));
    std::vector<Done> earlier = timeline.unfinished_transfers(clock);
    std::promise<void> done;
    timeline.transfers.emplace_back(clock.advance(key_of(stream)), done.get_future());
    last_ = clock;
    ++issued_;
    std::optional<Transfer> transfer(std::in_place, gloo_, getGroupUid(), options->timeout);
    std::thread([transfer = std::move(transfer), operations = std::move(operations), bytes = std::move(bytes),
                 earlier = std::move(earlier), done = std::move(done), device = stream.device_index()]() mutable {
      transfer->run(operations, earlier, device);
      // Whoever sees the end may use the memory again, or exit.
      transfer.reset();
      bytes.clear();
      done.set_value();
    }).detach();
  }

  c10::DeviceIndex device_for(const std::vector<Operation>& operations) {
    for (const Operation& operation : operations) {
      for (const Tensors* tensors : {&operation.inputs, &operation.outputs}) {
        for (const Tensor& tensor : *tensors) {
          if (tensor.defined()) last_device_ = tensor.get_device();
        }
      }
    }
    if (!last_device_) last_device_ = current_device().index();
    return *last_device_;
  }

  c10::Stream own_stream(c10::DeviceIndex device) {
    if (!streams_.count(device)) {
      streams_.emplace(device, timeline.add_stream(device, priority_, c10::str("the stream of group ", getGroupUid())));
    }
    return streams_.at(device);
  }

  static inline std::atomic<uint64_t> made_ = 0;

  const uint64_t serial_ = ++made_;
  const c10::intrusive_ptr<c10d::Backend> gloo_;
  const int priority_;
  Clock last_;  // at the end of the latest call, which NCCL makes the next one follow
  User user_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  std::optional<c10::DeviceIndex> last_device_;
  std::optional<InUse> batching_;
  std::vector<Operation> batch_;
  bool batch_is_async_ = false;
  c10::intrusive_ptr<Work> lone_message_;
  uint64_t issued_ = 0;
};

}  // namespace sim
