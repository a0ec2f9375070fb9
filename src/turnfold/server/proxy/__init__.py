"""The proxy: a provider's routes, with a conversation between the client and the model.

`relay` carries one request and its reply over HTTP. `callers` says who sent it, `sessions` finds
its conversation, `call` records and folds it, and `upstream` is asked as often as turnfold's own
tools need. A `route` knows one provider's paths and shapes, and `routes` lists them all.
"""
