package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	natsserver "github.com/nats-io/nats-server/v2/server"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/transport/realm/server"
)

// A broker is a kind of server that a contender talks to.
type broker string

const (
	memory   broker = "memory"
	realm    broker = "realm"
	rabbitMQ broker = "rabbitmq"
	nats     broker = "nats"
	natsSync broker = "nats-fsync"
)

// The program runs itself with these set to be a broker.
const (
	serveEnv   = "FERRY_BENCH_SERVE"
	dataEnv    = "FERRY_BENCH_DATA"
	profileEnv = "FERRY_BENCH_PROFILE"
)

// An environment gives each run an empty broker.
type environment struct {
	duration time.Duration
	profile  string
	rabbit   *rabbittest.Node
}

// open returns the URL of an empty broker: a new process, or for RabbitMQ a
// new vhost.
func (e *environment) open(kind broker) (url string, stop func() error, err error) {
	switch kind {
	case memory:
		return "memory://" + rand.Text(), func() error { return nil }, nil
	case rabbitMQ:
		if e.rabbit == nil {
			if e.rabbit, err = rabbittest.New(rabbittest.Options{}); err != nil {
				return "", nil, err
			}
		}
		vhost, err := e.rabbit.AddVhost(rand.Text()[:8])
		return vhost.URL(), vhost.Delete, err
	default:
		return e.spawn(kind)
	}
}

func (e *environment) close() {
	if e.rabbit != nil {
		e.rabbit.Close()
	}
}

// spawn starts a server that prints its URL, and stops when its input closes.
func (e *environment) spawn(kind broker) (url string, stop func() error, err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	dir, err := os.MkdirTemp("", "ferry-bench-")
	if err != nil {
		return "", nil, err
	}
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), serveEnv+"="+string(kind), dataEnv+"="+dir, profileEnv+"="+e.profile)
	cmd.Stderr = os.Stderr
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return "", nil, errors.Join(err, os.RemoveAll(dir))
	}
	stop = func() error { return errors.Join(stdin.Close(), cmd.Wait(), os.RemoveAll(dir)) }
	if url, err = bufio.NewReader(stdout).ReadString('\n'); err != nil {
		return "", nil, errors.Join(fmt.Errorf("start %s: %w", kind, err), stop())
	}
	return strings.TrimSpace(url), stop, nil
}

func serve(kind string) error {
	start := startNATS
	if broker(kind) == realm {
		start = startRealm
		if prefix := os.Getenv(profileEnv); prefix != "" {
			stop, err := profileTo(prefix + ".realm")
			if err != nil {
				return err
			}
			defer stop()
		}
	}
	url, stop, err := start(broker(kind), os.Getenv(dataEnv))
	if err != nil {
		return err
	}
	fmt.Println(url)
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, stop())
}

func startRealm(_ broker, dir string) (url string, stop func() error, err error) {
	cfg := server.Config{DataDir: dir}
	listener, err := cfg.Listen("127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	srv, err := server.New(cfg)
	if err != nil {
		return "", nil, err
	}
	go func() { _ = srv.Serve(listener) }() // a failure shows in the run
	return "realm://" + listener.Addr().String(), func() error { return srv.Shutdown(context.Background()) }, nil
}

func startNATS(kind broker, dir string) (url string, stop func() error, err error) {
	srv, err := natsserver.NewServer(&natsserver.Options{
		Host: "127.0.0.1", Port: natsserver.RANDOM_PORT, NoSigs: true,
		JetStream: true, StoreDir: dir, SyncAlways: kind == natsSync,
	})
	if err != nil {
		return "", nil, err
	}
	srv.Start()
	if !srv.ReadyForConnections(30 * time.Second) {
		return "", nil, errors.New("nats-server did not start")
	}
	return srv.ClientURL(), func() error {
		srv.Shutdown()
		return nil
	}, nil
}
