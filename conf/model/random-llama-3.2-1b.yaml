path: random:llama-3.2-1b # random weights, for timing
revision: null
