# Uses all that PyTorch's caching allocator offers.
#
# each: statistics+out_of_memory+pools waited+streams+graphs+never_waits+biased workers+sharing nccl
# checked: any
#
# case: expandable-segments
# args: waited+streams+graphs+biased+pools
# shell: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True $CTL run -- python3 $APP "$@"
# checked: any
#
# case: stream-ordered-backend
# args: streams
# shell: PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync $CTL run -- python3 $APP "$@"
# checked: any

import ctypes
import tempfile
import threading

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from support import digest, over, pointer, run_named, sleep


def statistics():
    def show():
        print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())

    tensors = [torch.ones(size, device="cuda") for size in (1, 1000, 100_001, 30_000_001)]
    show()
    del tensors[1:]
    show()
    torch.cuda.reset_peak_memory_stats()
    show()
    print(torch.cuda.memory_stats()["allocation.all.current"], len(torch.cuda.memory_snapshot()))
    del tensors
    torch.cuda.empty_cache()
    print(torch.cuda.memory_reserved())
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(1001))
    tensor = torch.ones(1001, device="cuda")
    tensor.untyped_storage().resize_(0)
    print(tensor.resize_(5000).fill_(2).sum().item())


def out_of_memory():
    for size in (1 << 40, 1 << 62):
        try:
            torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            print(str(error)[:19])
    print(torch.ones(5, device="cuda").sum().item())


def streams():
    side, totals = torch.cuda.Stream(), []
    for size in range(1000, 400_000, 997):
        tensor = torch.full((size,), 1.0, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            totals.append(tensor.sum())
        if size % 2:
            tensor.record_stream(side)
        else:
            torch.cuda.current_stream().wait_stream(side)
    side.synchronize()
    print(digest(*totals))


def waited():
    # The tensor's own stream is idle, and only waits for the one that uses it.
    side, totals = torch.cuda.Stream(), []
    for is_late in (False, False, True, True):
        tensor = torch.ones(1 << 20, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            sleep(200)
            totals.append(tensor.sum())
        if not is_late:
            torch.cuda.current_stream().wait_stream(side)
        del tensor
        successor = torch.empty(1 << 20, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        totals.append(successor.zero_().sum())
        del successor
    print(digest(*totals))


def graphs():
    weights, inputs = torch.randn(2, 333, 333, device="cuda") / 18
    torch.tanh(inputs @ weights)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        hidden = inputs
        for rows in range(333, 300, -1):
            hidden = torch.tanh(hidden[:rows] @ weights)
    with torch.cuda.graph(second, pool=first.pool()):
        outputs = (hidden * 2).softmax(1)
    for _ in range(3):
        inputs.normal_()
        first.replay()
        second.replay()
        print(digest(outputs))
        torch.cuda.empty_cache()
    del first, second, hidden, outputs
    torch.cuda.empty_cache()


def never_waits():
    """Tensors come and go while their stream is held up by a word that only the host can set."""

    def churn():
        for _ in range(300):
            [torch.empty(size, device="cuda") for size in (1, 1001, 400_001, 3_000_001)]

    gate, stream = torch.zeros(1, dtype=torch.int32).pin_memory(), torch.cuda.Stream()
    rescue = threading.Timer(20, gate.fill_, [1])
    wait_until = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    with torch.cuda.stream(stream):
        churn()
        torch.cuda.synchronize()
        assert wait_until(ctypes.c_void_p(stream.cuda_stream), pointer(gate), 1, 0) == 0
        rescue.start()
        churn()
    rescue.cancel()
    print("waited:", bool(gate.item()))
    gate.fill_(1)
    stream.synchronize()


def biased():
    """Pointers far below their tensors, in memory that many have had, with the GPU behind."""
    places = torch.arange(1000, device="cuda")
    sleep(50)
    for size in range(1000, 1050):
        chunks = [torch.zeros(size, device="cuda") for _ in range(20)]
        for number, chunk in enumerate(chunks):
            below = number * 1001
            over(chunk.data_ptr() - 4 * below, below + size).index_fill_(0, places + below, number)
    print(digest(*chunks))


def pools():
    pool = torch.cuda.MemPool()
    for size in (1001, 2_000_001, 1001):
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(size, device="cuda")
        print(tensor.sum().item())
    del tensor


def workers():
    total = torch.zeros(1, device="cuda")
    rows = torch.arange(6400.0).view(64, 100)
    loader = torch.utils.data.DataLoader(rows, batch_size=8, num_workers=2, pin_memory=True)
    print(sum((batch.cuda(non_blocking=True).sum() for batch in loader), total).item())


def double(requests, replies):
    for tensor in iter(requests.get, None):
        tensor.mul_(2)
        torch.cuda.synchronize()
        del tensor
        replies.put(None)


def sharing():
    spawn = mp.get_context("spawn")
    requests, replies = spawn.Queue(), spawn.Queue()
    worker = spawn.Process(target=double, args=(requests, replies))
    worker.start()
    for size in (7, 1001, 3_000_001):
        tensor = torch.arange(size, device="cuda")
        requests.put(tensor[3:])
        replies.get(timeout=60)
        print(digest(tensor))
    requests.put(None)
    worker.join()


def nccl():
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(33, 77).cuda())
        for _ in range(3):
            model(torch.randn(5, 33, device="cuda")).sum().backward()
        gathered = torch.empty(77, 33, device="cuda")
        dist.all_gather_into_tensor(gathered, model.module.weight.grad)
        dist.all_reduce(gathered)
        print(digest(gathered))
        dist.destroy_process_group()


if __name__ == "__main__":
    run_named(globals())
