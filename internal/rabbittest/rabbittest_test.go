package rabbittest

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"go.uber.org/goleak"
)

const ownerEnv = "RABBITTEST_OWNER"

func TestMain(m *testing.M) {
	if os.Getenv(ownerEnv) != "" {
		ownNodeUntilKilled()
		return
	}
	goleak.VerifyTestMain(m)
}

// ownNodeUntilKilled prints a new node's directory and addresses.
func ownNodeUntilKilled() {
	n, err := New(Options{})
	if err != nil {
		panic(err)
	}
	defer n.Close()
	epmd := n.port - 1
	fmt.Println(n.cluster.dir, n.Addr(), loopback(n.distPort), loopback(epmd))
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listening(addr string) bool {
	conn, err := net.Dial("tcp", addr)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

func TestNothingOutlivesAKilledOwner(t *testing.T) {
	t.Parallel()
	Require(t)
	owner := exec.Command(os.Args[0])
	owner.Env, owner.Stderr = append(os.Environ(), ownerEnv+"=1"), os.Stderr
	_, err := owner.StdinPipe()
	check(t, err)
	out, err := owner.StdoutPipe()
	check(t, err)
	check(t, owner.Start())
	line, err := bufio.NewReader(out).ReadString('\n')
	check(t, err)
	dir, addrs := strings.Fields(line)[0], strings.Fields(line)[1:]
	for _, addr := range addrs {
		if !listening(addr) {
			t.Errorf("nothing listens on %s", addr)
		}
	}

	check(t, owner.Process.Kill())
	_ = owner.Wait()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		_, err := os.Stat(dir)
		if errors.Is(err, os.ErrNotExist) && !slices.ContainsFunc(addrs, listening) {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s or one of %v is still there", dir, addrs)
		}
	}
}

func TestNodeShowsWhatClientsDo(t *testing.T) {
	t.Parallel()
	n := Start(t, Options{TLS: true, RequireClientCert: true, Config: []string{"channel_max = 9"}})
	v := n.Vhost(t)
	check(t, n.AddUser("zoë", "p@ss/word"))
	check(t, v.Permit("zoë", ".*", ".*", ".*"))
	conn, err := amqp091.DialConfig(v.URLAs("zoë", "p@ss/word"), amqp091.Config{Properties: amqp091.Table{"connection_name": "mine"}})
	check(t, err)
	defer conn.Close()
	if conn.Config.ChannelMax != 9 {
		t.Errorf("channel_max is %d, want 9", conn.Config.ChannelMax)
	}
	ch, err := conn.Channel()
	check(t, err)
	check(t, ch.Confirm(false))
	for _, kind := range []string{"classic", "quorum"} {
		_, err = ch.QueueDeclare(kind, true, false, false, false, amqp091.Table{"x-queue-type": kind})
		check(t, err)
		for range 3 {
			confirm, err := ch.PublishWithDeferredConfirm("", kind, false, false, amqp091.Publishing{})
			check(t, err)
			confirm.Wait()
		}
		_, _, err = ch.Get(kind, false)
		check(t, err)
	}

	connections, err := v.Connections()
	check(t, err)
	if want := []Connection{{Name: "mine", User: "zoë", Node: n.Name(), Channels: 1}}; !slices.Equal(connections, want) {
		t.Errorf("connections are %+v, want %+v", connections, want)
	}
	queues, err := v.Queues()
	check(t, err)
	if len(queues) != 2 {
		t.Errorf("queues are %+v, want two", queues)
	}
	for _, q := range queues {
		if q.Ready != 2 || q.Unacked != 1 || q.Leader != n.Name() || q.Quorum != (q.Name == "quorum") {
			t.Errorf("queue is %+v, want 2 ready and 1 unacked", q)
		}
	}
	if out, err := n.Ctl("list_vhosts"); !strings.Contains(out, v.Name) {
		t.Errorf("list_vhosts gave %q, %v; want %s", out, err, v.Name)
	}
	if err := n.Eval(nil, "1 = 2"); err == nil || !strings.Contains(err.Error(), "badmatch") {
		t.Errorf("a failed match gave %v", err)
	}

	for commonName, admitted := range map[string]bool{"guest": true, "": false} {
		config, err := n.ClientTLS(commonName)
		check(t, err)
		secure, err := amqp091.DialTLS_ExternalAuth("amqps://"+n.TLSAddr(), config)
		if (err == nil) != admitted {
			t.Errorf("TLS as %q: %v", commonName, err)
		}
		if err == nil {
			check(t, secure.Close())
		}
	}

	check(t, conn.Close())
	check(t, n.Stop())
	if listening(n.Addr()) {
		t.Error("a stopped node still listens")
	}
}

func TestMissingRabbitMQ(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	if _, err := New(Options{}); !errors.Is(err, ErrNotInstalled) {
		t.Errorf("New gave %v, want ErrNotInstalled", err)
	}
	for setting, want := range map[string]string{"": "--- SKIP", "1": "--- FAIL"} {
		t.Setenv(RequireEnv, setting)
		out, _ := exec.Command(os.Args[0], "-test.v", "-test.run=TestNodeShowsWhatClientsDo").CombinedOutput()
		if !strings.Contains(string(out), want) || !strings.Contains(string(out), "make test") {
			t.Errorf("with %s=%q, want %s and advice in:\n%s", RequireEnv, setting, want, out)
		}
	}
}
