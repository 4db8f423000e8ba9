// Runs the correct programs that some seeds stand for. In each, up to three threads allocate, copy,
// launch, capture, replay and free at random, and compare their buffers with the same steps on the host.
//
// nvcc: -std=c++20 -lcuda
// each: 0..6 6..12 12..18
//
// case: guard
// args: 18..22
// flags: --mode guard
// checked: none
//
// case: pools
// args: 26..32 pools
//
// case: guard-pages
// args: 22..26
// flags: --alignment 1024

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include "../../stall.cuh"
#include "buffers.cuh"

constexpr int STEPS = 300, MAX_BUFFERS = 24, MAX_GRAPHS = 4;

using Shared = std::shared_ptr<Buffer>;

// Where shared and local memory lie among generic addresses.
Word *other_spaces[2];

__global__ void find_spaces(uint64_t *starts) {
    starts[0] = uint64_t(__cvta_shared_to_generic(0));
    starts[1] = uint64_t(__cvta_local_to_generic(0));
}

// Work that a stream or a graph has been given: the buffers that it uses, and what it does to them.
struct Work {
    std::vector<Shared> buffers;
    std::vector<std::function<void()>> effects;

    void apply() const {
        for (auto &effect : effects) effect();
    }
};

struct Graph {
    cudaGraphExec_t executable;
    Work work;
    bool allocates;
};

// Some words of a buffer.
struct Part {
    Shared buffer;
    int start;

    Word *words() const { return buffer->words + start; }
    Word *expected() const { return buffer->expected.data() + start; }
};

// One thread of a program. Its buffers are its own, and events order their uses in its streams.
class Worker {
    Random random;
    Allocators allocators;
    cudaStream_t streams[3] = {new_stream(), new_stream(), cudaStreamPerThread};
    std::vector<Shared> buffers;
    std::vector<Graph> graphs;
    Shared table = std::make_shared<Buffer>(Allocator::Device);
    Word *stale = nullptr;
    uint64_t digest = 0;

    // The stream of the present step, and its work so far.
    cudaStream_t stream = streams[0];
    Work work;
    bool is_capturing = false;

    static cudaEvent_t new_event() {
        cudaEvent_t event;
        CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
        return event;
    }

    // Scratch memory has no event, since it lives in one stream.
    void use(const Shared &buffer) {
        if (!buffer->used) return;
        if (!is_capturing) CHECK(cudaStreamWaitEvent(stream, buffer->used));
        work.buffers.push_back(buffer);
    }

    void end_step() {
        work.apply();
        for (auto &buffer : work.buffers) CHECK(cudaEventRecord(buffer->used, stream));
        work = {};
    }

    // Most parts touch an end of their buffer.
    Part part_of(const Shared &buffer, int count) {
        use(buffer);
        int spare = buffer->count() - count;
        return {buffer, random.one_of({0, spare, random.below(spare + 1)})};
    }

    int common_count(const Shared &to, const Shared &from) {
        int most = std::min(to->count(), from->count());
        return random.one_in(2) ? most : 1 + random.below(most);
    }

    Shared other_than(const Shared &buffer) {
        Shared other = random.among(buffers);
        return other == buffer ? other_than(buffer) : other;
    }

    template <class... Parameters> void launch(void (*kernel)(Parameters...), int threads, auto... arguments) {
        kernel<<<(threads + THREADS - 1) / THREADS, THREADS, 0, stream>>>(arguments...);
        CHECK(cudaGetLastError());
    }

    void initialise(const Shared &buffer) {
        landmarks.add(buffer->words, buffer->count());
        Word salt = random.next();
        launch(fill, buffer->count(), buffer->words, buffer->count(), salt);
        work.effects.push_back([=] {
            for (int i = 0; i < buffer->count(); i++) buffer->expected[i] = salt + i;
        });
    }

    template <class Idiom> void mix_by(Word *to, Word *from, int count, Word salt) {
        Operands<Idiom> all = {{{to, count, from, stale}, random}, {{from, count, to, stale}, random}};
        if (random.one_in(2)) return launch(mix_passed<Idiom>, 1 + random.below(count), all, count, salt);
        Table bytes = {};
        static_assert(sizeof all <= sizeof bytes);
        memcpy(&bytes, &all, sizeof all);
        use(table);
        store<<<1, 1, 0, stream>>>((Table *)table->words, bytes);
        launch(mix_loaded<Idiom>, count, (Operands<Idiom> *)table->words, count, salt);
    }

    void mix_in_loop(Word *to, Word *from, int count, Word salt) {
        if (random.one_in(3)) return launch(mix_walking, count / 8 + 1, to + count, from + count, count, salt);
        launch(random.one_in(2) ? mix_vectors : mix_staged, count, to, from, count, salt);
    }

    void compute(const Shared &target, const Shared &source) {
        static constexpr void (Worker::*WAYS[])(Word *, Word *, int, Word) = {
            &Worker::mix_by<Plain>,       &Worker::mix_by<FromEnd>,       &Worker::mix_by<Biased<int>>,
            &Worker::mix_by<Matrix>,      &Worker::mix_by<Wrapping>,      &Worker::mix_by<Biased<long>>,
            &Worker::mix_by<Distance>,    &Worker::mix_by<Xor>,           &Worker::mix_by<Packed>,
            &Worker::mix_by<Halves>,      &Worker::mix_by<RoundedUp>,     &Worker::mix_by<Choice>,
            &Worker::mix_by<Chunks>,      &Worker::mix_by<ThroughShared>, &Worker::mix_by<ThroughCall>,
            &Worker::mix_in_loop,         &Worker::mix_in_loop,           &Worker::mix_by<Biased<int>>,
            &Worker::mix_by<Biased<long>>,
        };
        int count = common_count(target, source);
        Part to = part_of(target, count), from = part_of(source, count);
        Word salt = random.next();
        (this->*random.among(WAYS))(to.words(), from.words(), count, salt);
        work.effects.push_back([=] {
            for (int i = 0; i < count; i++) to.expected()[i] = mix(to.expected()[i], from.expected()[i], salt);
        });
    }

    // The last row ends with the part, short of its pitch.
    void copy(const Shared &target, const Shared &source) {
        int count = common_count(target, source), width = 1 + random.below(count), pitch = width + random.below(40);
        int rows = (count - width) / pitch + 1;
        count = (rows - 1) * pitch + width;
        Part to = part_of(target, count), from = part_of(source, count);
        size_t step = pitch * sizeof(Word), bytes = width * sizeof(Word);
        CHECK(rows == 1 ? cudaMemcpyAsync(to.words(), from.words(), bytes, cudaMemcpyDefault, stream)
                        : cudaMemcpy2DAsync(to.words(), step, from.words(), step, bytes, rows, cudaMemcpyDefault, stream));
        work.effects.push_back([=] {
            for (int row = 0; row < rows; row++) memcpy(to.expected() + row * pitch, from.expected() + row * pitch, bytes);
        });
    }

    void set(const Shared &target) {
        int count = 1 + random.below(target->count()), byte = random.below(256);
        Part to = part_of(target, count);
        CHECK(cudaMemsetAsync(to.words(), byte, count * sizeof(Word), stream));
        work.effects.push_back([=] { memset(to.expected(), byte, count * sizeof(Word)); });
    }

    void operate() {
        Shared target = random.among(buffers), source = other_than(target);
        if (random.one_in(6) && !(target->is_on_host() && source->is_on_host())) return copy(target, source);
        if (random.one_in(12) && !target->is_on_host()) return set(target);
        compute(target, source);
    }

    // In a capture, this makes an allocation node and a free node.
    void operate_through_scratch() {
        Shared scratch = std::make_shared<Buffer>(Allocator::Ordered);
        scratch->expected.resize(1 + random.below(3000));
        CHECK(cudaMallocAsync(&scratch->words, scratch->count() * sizeof(Word), stream));
        initialise(scratch);
        compute(scratch, random.among(buffers));
        compute(random.among(buffers), scratch);
        CHECK(cudaFreeAsync(scratch->words, stream));
    }

    // An old executable graph takes the new one's work, if CUDA allows that.
    void capture_graph() {
        bool allocates = random.one_in(3);
        cudaGraph_t graph;
        cudaStream_t later = std::exchange(stream, streams[1]);
        is_capturing = true;
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        for (int steps = 1 + random.below(3); steps > 0; steps--) allocates ? operate_through_scratch() : operate();
        CHECK(cudaStreamEndCapture(stream, &graph));
        is_capturing = false, stream = later;
        cudaGraphExec_t executable = nullptr;
        if (graphs.size() == MAX_GRAPHS) {
            cudaGraphExecUpdateResultInfo result;
            executable = graphs[0].executable;
            if (allocates || graphs[0].allocates || cudaGraphExecUpdate(executable, graph, &result) != cudaSuccess) {
                cudaGetLastError();
                CHECK(cudaGraphExecDestroy(std::exchange(executable, nullptr)));
            }
            graphs.erase(graphs.begin());
        }
        graphs.push_back({executable ? executable : instantiate(graph), std::exchange(work, {}), allocates});
        CHECK(cudaGraphDestroy(graph));
        replay_graph(graphs.back());
    }

    void replay_graph(const Graph &graph) {
        for (auto &buffer : graph.work.buffers) use(buffer);
        work.effects = graph.work.effects;
        CHECK(cudaGraphLaunch(graph.executable, stream));
    }

    void allocate() {
        Shared buffer = std::make_shared<Buffer>(allocators.allocate(random, stream));
        buffer->used = new_event();
        use(buffer);
        initialise(buffer);
        buffers.push_back(buffer);
    }

    void verify(const Buffer &buffer) {
        std::vector<Word> actual(buffer.count());
        CHECK(cudaStreamWaitEvent(stream, buffer.used));
        CHECK(cudaStreamSynchronize(stream));
        CHECK(cudaMemcpyAsync(actual.data(), buffer.words, actual.size() * sizeof(Word), cudaMemcpyDefault, stream));
        CHECK(cudaStreamSynchronize(stream));
        REQUIRE(actual == buffer.expected);
        for (Word word : actual) digest = (digest ^ word) * 0x100000001b3;
    }

    void release(Shared buffer) {
        std::erase_if(graphs, [&](const Graph &graph) {
            bool uses = std::count(graph.work.buffers.begin(), graph.work.buffers.end(), buffer);
            if (uses) CHECK(cudaGraphExecDestroy(graph.executable));
            return uses;
        });
        CHECK(cudaStreamWaitEvent(stream, buffer->used));
        allocators.release(*buffer, random, stream);
        CHECK(cudaEventDestroy(buffer->used));
        stale = buffer->words;
        std::erase(buffers, buffer);
    }

    // The stream may still have work.
    void replace_stream() {
        CHECK(cudaStreamDestroy(std::exchange(streams[0], new_stream())));
        allocators.trim();
    }

    void step() {
        stream = random.among(streams);
        int choice = random.below(100);
        if (buffers.size() < 3 || (choice < 22 && buffers.size() < MAX_BUFFERS)) allocate();
        else if (choice < 38) release(random.among(buffers));
        else if (choice < 46) verify(*random.among(buffers));
        else if (choice < 52) capture_graph();
        else if (choice < 62 && !graphs.empty()) replay_graph(random.among(graphs));
        else if (choice < 65) operate_through_scratch();
        else if (choice < 66) replace_stream();
        else if (choice < 69) launch(stall, 1, 1 + random.below(3));
        else if (choice < 70) landmarks.add(random.among(other_spaces), 1000);
        else operate();
        end_step();
    }

  public:
    Worker(uint64_t seed, int index) : random{seed}, allocators(index) {}

    // Gives a hash of all that it has read back.
    uint64_t run() {
        CHECK(cudaMalloc(&table->words, sizeof(Table)));
        table->used = new_event();
        for (int count = 0; count < STEPS; count++) step();
        stream = streams[1];
        while (!buffers.empty()) verify(*buffers.back()), release(buffers.back());
        release(table);
        for (cudaStream_t own : streams) CHECK(cudaStreamSynchronize(own));
        for (cudaStream_t own : {streams[0], streams[1]}) CHECK(cudaStreamDestroy(own));
        return digest;
    }
};

// Stops `threads` for a moment at any instruction, as a busy machine does, until all are `done`.
void interrupt(std::vector<std::thread> &threads, const std::atomic<size_t> &done) {
    signal(SIGUSR1, [](int) {
        int saved = errno;
        usleep(300);
        errno = saved;
    });
    for (size_t turn = 0; done < threads.size(); turn++) {
        pthread_kill(threads[turn % threads.size()].native_handle(), SIGUSR1);
        usleep(300);
    }
}

int main(int count, char **arguments) {
    unsigned first, end;
    has_own_pools = count == 3 && strcmp(arguments[2], "pools") == 0;
    REQUIRE(count == 2 + has_own_pools && sscanf(arguments[1], "%u..%u", &first, &end) == 2);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    uint64_t *starts = device_array<uint64_t>(2);
    find_spaces<<<1, 1>>>(starts);
    for (int k : {0, 1}) other_spaces[k] = (Word *)(read_back(starts + k) << 16 >> 16);
    for (unsigned seed = first; seed < end; seed++) {
        printf("seed %u\n", seed);
        Random random{seed};
        std::vector<uint64_t> digests(1 + seed % MAX_WORKERS);
        std::vector<std::thread> threads;
        // Buffers are placed in other ways once there are many.
        std::vector<void *> crowd(seed % 4 == 3 ? 512 : 0);
        for (void *&block : crowd) CHECK(cudaMalloc(&block, 4));
        std::atomic<size_t> done = 0;
        for (size_t index = 0; index < digests.size(); index++) {
            threads.emplace_back([&, index, own = random.next()] { digests[index] = Worker(own, index).run(), done++; });
        }
        if (threads.size() > 1) interrupt(threads, done);
        for (auto &thread : threads) thread.join();
        finish();
        for (void *block : crowd) CHECK(cudaFree(block));
        for (uint64_t digest : digests) printf("%016lx\n", digest);
    }
}
