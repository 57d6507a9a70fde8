"""Pass 4: cuts a micro-batch's ops into the segments that actions run, and finds the tensors that pass between them."""
