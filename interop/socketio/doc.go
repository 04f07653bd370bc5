// Package socketio holds tests of the realm server with npm's socket.io-client
// on one side and Ferry's Go client on the other. They have the build tag
// interop, and `make interop` runs them.
package socketio
