package compat_test

import (
	"context"
	"net/http/httptest"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/transport/realm/server"
)

// serve starts a server with the given auth, and returns its host:port.
func serve(t *testing.T, auth server.Auth) string {
	s := must(server.New(server.Config{
		InMemory: true, Auth: auth, Logger: zap.NewNop(), PingInterval: time.Second, PingTimeout: 5 * time.Second,
	}))(t)
	web := httptest.NewServer(s)
	t.Cleanup(func() {
		check(t, s.Shutdown(context.Background()))
		web.Close()
	})
	return web.Listener.Addr().String()
}
