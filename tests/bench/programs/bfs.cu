// Breadth-first search of a random graph, level by level with frontier masks.
// Planted bug: one edge leads to a node that does not exist.
#include "bench.cuh"

struct Graph {
    int nodes;
    const int* starts;
    const int* targets;
};

// Threads that reach the same node write the same values, so the race does not show.
__global__ void expand(Graph graph, bool* frontier, bool* next, const bool* visited, int* distance) {
    int node = blockIdx.x * blockDim.x + threadIdx.x;
    if (node >= graph.nodes || !frontier[node]) return;
    frontier[node] = false;
    for (int edge = graph.starts[node]; edge < graph.starts[node + 1]; edge++) {
        int target = graph.targets[edge];
        if (!visited[target]) {
            distance[target] = distance[node] + 1;
            next[target] = true;
        }
    }
}

__global__ void advance(int nodes, bool* frontier, bool* next, bool* visited) {
    int node = blockIdx.x * blockDim.x + threadIdx.x;
    if (node >= nodes || !next[node]) return;
    frontier[node] = visited[node] = true;
    next[node] = false;
}

struct IsSource {
    __device__ bool operator()(size_t node) const { return node == 0; }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int nodes = 4'000'000, levels = 12;
    Array<int> starts(nodes + 1, RowStarts{8, 1});
    Array<int> targets(starts.get(nodes), Between{0, nodes, 2}), distance(nodes);
    Array<bool> frontier(nodes), next(nodes), visited(nodes);
    if (run.bug) targets.set(0, nodes);
    auto reset = [&] {
        frontier.fill(IsSource{});
        visited.fill(IsSource{});
        next.set_bytes(0);
        distance.set_bytes(0);
    };
    run.time(distance, reset, [&] {
        for (int level = 0; level < levels; level++) {
            expand<<<blocks(nodes, 512), 512>>>(Graph{nodes, starts, targets}, frontier, next, visited, distance);
            advance<<<blocks(nodes, 512), 512>>>(nodes, frontier, next, visited);
        }
    });
}
