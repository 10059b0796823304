path: random:llama-3.1-8b # random weights, for timing
revision: null
