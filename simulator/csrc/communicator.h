// A backend with NCCL's rules. Each communicator has a stream, and a thread that stands for it and
// moves the bytes over gloo, one operation at a time in the order of issue.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <future>
#include <thread>

#include "memory.h"

namespace sim {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// What one communicator's thread works with. It may outlive the backend.
struct Link {
  c10::intrusive_ptr<c10d::Backend> gloo;
  std::atomic<std::chrono::milliseconds> timeout;
  std::shared_future<void> last;
  std::thread::id user;  // the thread that is inside a call, if any
  int calls = 0;

  // Flat tensors, each with its peer. Those between two ranks are matched in order.
  void swap(const std::vector<std::pair<int, Tensor>>& sends, const std::vector<std::pair<int, Tensor>>& receives) {
    std::vector<WorkPtr> works;
    std::deque<Tensor> to_self;
    for (const auto& [peer, tensor] : sends) {
      Tensors message{tensor.view(at::kByte)};
      if (peer == gloo->getRank()) to_self.push_back(message[0]);
      else if (tensor.numel()) works.push_back(gloo->send(message, peer, 0));
    }
    for (const auto& [peer, tensor] : receives) {
      Tensors message{tensor.view(at::kByte)};
      if (peer == gloo->getRank()) {
        TORCH_CHECK(!to_self.empty(), "a rank receives from itself what it does not send");
        std::memmove(message[0].data_ptr(), to_self.front().data_ptr(), message[0].numel());
        to_self.pop_front();
      } else if (tensor.numel()) {
        works.push_back(gloo->recv(message, peer, 0));
      }
    }
    for (auto& work : works) work->wait(timeout);
  }

  // Each rank's `outgoing[r]` lands in rank r's `incoming`. Undefined tensors are skipped.
  void all_to_all(const Tensors& outgoing, const Tensors& incoming) {
    auto by_peer = [](const Tensors& tensors) {
      std::vector<std::pair<int, Tensor>> messages;
      for (size_t peer = 0; peer < tensors.size(); ++peer) {
        if (tensors[peer].defined()) messages.emplace_back(peer, tensors[peer]);
      }
      return messages;
    };
    swap(by_peer(outgoing), by_peer(incoming));
  }

  // NCCL pairs collectives by their order alone, and hangs or corrupts if they differ.
  void insist_alike(const std::string& signature, int device) {
    constexpr int64_t kLength = 256;
    int size = gloo->getSize();
    Tensor ours = at::zeros(kLength, at::kByte), theirs = at::empty({size, kLength}, at::kByte);
    auto text = c10::str(signature.substr(0, kLength - 32), " #", std::hash<std::string>()(signature) % 9973);
    ours[0] = device;
    text.copy(static_cast<char*>(ours.data_ptr()) + 1, text.size());
    all_to_all(Tensors(size, ours), theirs.unbind());
    for (int peer = 0; peer < size; ++peer) {
      const char* row = static_cast<const char*>(theirs[peer].const_data_ptr());
      if (text != row + 1) {
        report(c10::str("Mismatch: rank ", gloo->getRank(), " issued ", text, ", where rank ", peer,
                        " issued ", row + 1, "."));
      }
      TORCH_CHECK_WITH(DistBackendError, peer == gloo->getRank() || row[0] != device, "Duplicate GPU detected: rank ",
                       gloo->getRank(), " and rank ", peer, " are both on device ", device);
    }
  }
};

inline auto& links = *new std::vector<std::weak_ptr<Link>>;

void drain_communicators() {
  std::vector<std::shared_future<void>> pending;
  {
    Lock lock;
    for (auto& each : links) {
      if (auto link = each.lock(); link && link->last.valid()) pending.push_back(link->last);
    }
  }
  for (auto& operation : pending) operation.wait();
}

// For as long as a thread issues an operation, has a batch open, or is held up in a wait.
class InUse {
 public:
  explicit InUse(std::shared_ptr<Link> link) : link_(std::move(link)) {
    Lock lock;
    if (link_->calls && link_->user != std::this_thread::get_id()) {
      report("Two threads use one communicator at once, so the order of its operations is left to chance.");
    }
    link_->user = std::this_thread::get_id();
    ++link_->calls;
  }

  ~InUse() {
    Lock lock;
    --link_->calls;
  }

 private:
  std::shared_ptr<Link> link_;
};

// As torch does for NCCL, an operation keeps its memory from the allocator until it is waited for,
// or failing that until it is done.
struct Stash {
  c10::Stream stream;
  std::vector<c10::Storage> storages;

  ~Stash() {
    for (auto& storage : storages) device_allocator().recordStream(storage.data_ptr(), stream);
  }
};

class Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<Link> link, std::shared_ptr<Stash> stash, Tensors outputs, bool blocks_host)
      : link_(std::move(link)),
        stash_(std::move(stash)),
        done_(link_->last),
        clock_(timeline.before(key_of(stash_->stream))),
        outputs_(std::move(outputs)),
        blocks_host_(blocks_host) {}

  // It orders the current stream and nothing else. The thread stands still only because the
  // simulator runs the next kernel at once, so that is not counted as a wait.
  bool wait(std::chrono::milliseconds) override {
    finish_transfer();
    std::vector<c10::Storage> released;
    Lock lock;
    timeline.before(key_of(current_stream(stash_->stream.device_index()))).join(clock_);
    if (std::exchange(blocks_host_, false)) timeline.host_waits_for(clock_, "barrier");
    released.swap(stash_->storages);
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  Tensors result() override { return outputs_; }

  bool isCompleted() override {
    if (done_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    Lock lock;
    timeline.note_read_back("Work.is_completed");
    timeline.host.join(clock_);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    finish_transfer();
    c10::StreamGuard guard(stash_->stream);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{stash_->stream.device()});
    future->markCompleted(outputs_);
    return future;
  }

  bool was_waited_for() const { return waited_; }

 private:
  void finish_transfer() {
    InUse in_use(link_);
    waited_ = true;
    done_.get();
  }

  std::shared_ptr<Link> link_;
  std::shared_ptr<Stash> stash_;
  std::shared_future<void> done_;
  Clock clock_;
  Tensors outputs_;
  bool blocks_host_, waited_ = false;
};

class Communicator final : public c10d::Backend {
  // One call. `run` gets flat host aliases of the inputs and outputs.
  struct Operation {
    std::string_view name;
    std::string detail;  // what all ranks must agree on
    Tensors inputs, outputs;
    std::function<void(Link&, const Tensors&, const Tensors&)> run;
    std::optional<int> peer;  // of a send or a receive, which has no `run`
  };

 public:
  Communicator(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
      : Backend(gloo->getRank(), gloo->getSize()),
        options(c10::make_intrusive<Options>("simccl", timeout)),
        link_(std::make_shared<Link>()) {
    link_->gloo = std::move(gloo);
    Lock lock;
    links.push_back(link_);
  }

  const c10::intrusive_ptr<Options> options;

  const std::string getBackendName() const override { return options->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  bool supportsCoalescing() const override { return true; }

  void startCoalescing() override {
    TORCH_CHECK(!batching_, "a batch is already open on this communicator");
    batching_.emplace(link_);
  }

  WorkPtr endCoalescing() override {
    TORCH_CHECK(batching_, "no batch is open on this communicator");
    batching_.reset();
    return issue(std::exchange(batch_, {}));
  }

  WorkPtr send(Tensors& tensors, int peer, int) override { return submit({"send", "", tensors, {}, {}, peer}); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return submit({"recv", "", {}, tensors, {}, peer}); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    auto run = [op = opts.reduceOp, size = size_](Link& link, const Tensors& inputs, const Tensors& outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) reduce_into(link, outputs[i], Tensors(size, inputs[i]), op);
    };
    return submit({"all_reduce", describe(tensors, opts.reduceOp), tensors, tensors, run}, opts.asyncOp);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    bool root = rank_ == opts.rootRank;
    auto run = [op = opts.reduceOp, size = size_, root](Link& link, const Tensors& inputs, const Tensors& outputs) {
      Tensor total = root ? outputs[0] : inputs[0].clone();
      reduce_into(link, total, Tensors(size, inputs[0]), op);
    };
    return submit({"reduce", describe(tensors, opts.reduceOp), tensors, root ? tensors : Tensors(), run}, opts.asyncOp);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override {
    return allreduce(tensors, opts);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& pieces, Tensors& wholes,
                                          const c10d::ReduceScatterOptions& opts) override {
    check_pieces(pieces, wholes);
    auto run = [op = opts.reduceOp, size = size_](Link& link, const Tensors& inputs, const Tensors& outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) reduce_into(link, outputs[i], inputs[i].tensor_split(size), op);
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
    auto run = [size = size_](Link& link, const Tensors& inputs, const Tensors& outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) link.all_to_all(Tensors(size, inputs[i]), outputs[i].tensor_split(size));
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
    return submit({"barrier", "", {}, {}, [](auto&...) {}}, opts.asyncOp);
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
  static void reduce_into(Link& link, const Tensor& result, const Tensors& outgoing, const c10d::ReduceOp& op) {
    using Op = c10d::ReduceOp;
    int64_t size = outgoing.size();
    Tensor terms = at::empty({size, result.numel()}, result.options());
    link.all_to_all(outgoing, terms.unbind());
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
    auto run = [](Link& link, const Tensors& inputs, const Tensors& outputs) { link.all_to_all(inputs, outputs); };
    return submit({name, std::move(detail), std::move(outgoing), std::move(incoming), run}, async);
  }

  WorkPtr submit(Operation operation, bool async = true) {
    InUse in_use(link_);
    for (const Tensors* tensors : {&operation.inputs, &operation.outputs}) {
      for (const Tensor& tensor : *tensors) {
        if (!tensor.defined()) continue;
        TORCH_CHECK_VALUE(tensor.is_privateuseone() && !tensor.is_sparse(), "Tensors must be on the device and dense");
        TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      }
    }
    if (batching_) {
      batch_.push_back(std::move(operation));
      return nullptr;
    }
    bool alone = operation.peer.has_value();
    if (alone && lone_message_ && !lone_message_->was_waited_for()) {
      report("Unbatched: a send or receive was issued behind another, which holds up the communicator "
             "until a peer matches it. Use batch_isend_irecv.");
    }
    auto work = issue({std::move(operation)});
    lone_message_ = alone ? work : nullptr;
    if (!async) work->wait(kNoTimeout);
    return work;
  }

  c10::intrusive_ptr<Work> issue(std::vector<Operation> operations) {
    at::RecordFunctionGuard unobserved(false);
    Lock lock;
    auto stash = std::make_shared<Stash>(Stash{stream_for(operations)});
    timeline.before(key_of(stash->stream)).join(timeline.before(key_of(current_stream(stash->stream.device_index()))));
    Tensors results;
    bool barrier = false;
    for (Operation& operation : operations) {
      barrier |= operation.name == "barrier";
      Kernel kernel(stash->stream, operation.name);
      for (Tensors* tensors : {&operation.inputs, &operation.outputs}) {
        for (Tensor& tensor : *tensors) {
          if (!tensor.defined()) continue;
          if (tensors == &operation.inputs) kernel.reads(tensor);
          else kernel.writes(results.emplace_back(tensor));
          stash->storages.push_back(tensor.storage());
          tensor = host_alias(tensor);
          tensor.unsafeGetTensorImpl()->set_sizes_contiguous({tensor.numel()});
        }
      }
    }
    link_->timeout = options->timeout;
    std::packaged_task<void()> task([link = link_, earlier = link_->last, stash, operations]() mutable {
      // The future holds this function, which must not hold the link, memory and earlier futures.
      transfer(std::move(link), std::move(earlier), std::move(stash), std::move(operations));
    });
    link_->last = task.get_future();
    std::thread(std::move(task)).detach();
    ++issued_;
    return c10::make_intrusive<Work>(link_, stash, std::move(results), barrier);
  }

  static void transfer(std::shared_ptr<Link> link, std::shared_future<void> earlier, std::shared_ptr<Stash> stash,
                       std::vector<Operation> operations) {
    at::RecordFunctionGuard unobserved(false);
    if (earlier.valid()) earlier.get();  // after a failure, every later operation fails too
    std::vector<std::pair<int, Tensor>> sends, receives;
    for (const Operation& operation : operations) {
      if (!operation.peer) {
        link->insist_alike(c10::str(operation.name, operation.detail), stash->stream.device_index());
        operation.run(*link, operation.inputs, operation.outputs);
      } else if (operation.inputs.empty()) {
        receives.emplace_back(*operation.peer, operation.outputs[0]);
      } else {
        sends.emplace_back(*operation.peer, operation.inputs[0]);
      }
    }
    link->swap(sends, receives);
  }

  c10::Stream stream_for(const std::vector<Operation>& operations) {
    std::optional<c10::DeviceIndex> device;
    for (const Operation& operation : operations) {
      for (const Tensors* tensors : {&operation.inputs, &operation.outputs}) {
        for (const Tensor& tensor : *tensors) device = tensor.defined() ? tensor.get_device() : device;
      }
    }
    if (!device) device = last_device_.value_or(current_device().index());
    last_device_ = device;
    if (!streams_.count(*device)) {
      streams_.emplace(*device, timeline.add_stream(*device, c10::str("the stream of group ", getGroupUid())));
    }
    return streams_.at(*device);
  }

  std::shared_ptr<Link> link_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  std::optional<c10::DeviceIndex> last_device_;
  std::optional<InUse> batching_;
  std::vector<Operation> batch_;
  c10::intrusive_ptr<Work> lone_message_;
  uint64_t issued_ = 0;
};

}  // namespace sim
