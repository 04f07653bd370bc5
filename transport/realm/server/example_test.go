package server_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/realm"
	"github.com/ferrymq/ferry/transport/realm/server"
)

func Example() {
	ctx := context.Background()
	cfg := server.Config{InMemory: true}
	listener, err := cfg.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	s, err := server.New(cfg)
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		if err := s.Serve(listener); err != nil {
			log.Fatal(err)
		}
	}()

	conn, err := transport.Open(ctx, "realm://"+listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(conn.Health(), conn.Close(ctx), s.Shutdown(ctx))
	// Output: <nil> <nil> <nil>
}
