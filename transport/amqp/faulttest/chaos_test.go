//go:build chaos

package faulttest

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// These tests run one at a time, so that each has the machine for its figures.

func TestChaosCutAtEveryPointOfRecovery(t *testing.T) {
	s, proxy := startProxied(t, setup{convicts: true})
	t.Log(cutDuringRecovery(s, proxy, 47), "points")
	s.finish()
}

// Faults follow each other without waiting for a recovery.
func TestChaosLinkStorm(t *testing.T) {
	s, proxy := startProxied(t, setup{query: briskHeartbeat, publishers: 4, convicts: true})
	random := rand.New(rand.NewPCG(1, 2))
	direction := func() faultnet.Direction { return faultnet.Direction(random.IntN(2)) }
	faults := []func(){
		proxy.Cut,
		proxy.Down,
		func() { proxy.Freeze() },
		func() { proxy.Freeze(direction()) },
		func() { proxy.HalfOpen(faultnet.Client) },
		func() { proxy.HalfOpen(faultnet.Server) },
		func() { proxy.CutAfter(direction(), random.IntN(20_000)) },
	}
	for range 60 {
		faults[random.IntN(len(faults))]()
		time.Sleep(time.Duration(random.IntN(600)) * time.Millisecond)
		proxy.Restore()
		time.Sleep(time.Duration(random.IntN(1000)) * time.Millisecond)
	}
	t.Log(s.events.count(messaging.EventDisconnected), "links lost")
	s.finish()
}

func TestChaosBrokerKilledAgainAndAgain(t *testing.T) {
	node := rabbittest.Start(t, rabbittest.Options{})
	s := startScene(t, setup{vhost: node.DefaultVhost(), retryDelay: time.Second, publishers: 4})
	for range 5 {
		s.awaitProgress(300)
		node.Kill()
		check(t, node.Start())
	}
	s.finish()
}

// A temporary queue expires a minute after its consumer vanishes, but not
// while the consumer is merely idle, nor in a short outage after that.
func TestChaosTemporaryQueuesExpire(t *testing.T) {
	node := rabbittest.Start(t, rabbittest.Options{})
	vanishing, proxy := startProxiedOn(t, node, setup{})
	vanishing.drain()
	proxy.Down()
	_ = onTime(t, "Close", callLimit, vanishing.conn.Close) // it cannot reach the broker

	idle, proxy := startProxiedOn(t, node, setup{})
	idle.drain()
	time.Sleep(driver.TemporaryQueueLife * 3 / 2)
	proxy.Down()
	node.Kill()
	check(t, node.Start())
	direct, _ := open(t, idle.vhost.URL())
	own := idle.publisher
	var err error
	idle.publisher, err = direct.Publisher(within(t, patience), messaging.PublisherConfig{Mandatory: true})
	check(t, err)
	for start := time.Now(); time.Since(start) < driver.TemporaryQueueLife/4; time.Sleep(time.Second) {
		check(t, idle.publish(viaTopic, 1)[0])
	}
	check(t, direct.Close(within(t, patience)))
	idle.publisher = own
	proxy.Restore()
	idle.startLoad()
	idle.finish()

	eventually(t, func() error {
		queues, err := vanishing.vhost.Queues()
		for _, q := range queues {
			if !strings.HasSuffix(q.Name, jobsQueue) && !strings.HasSuffix(q.Name, echoQueue) {
				return fmt.Errorf("queue %s has outlived its consumer", q.Name)
			}
		}
		return err
	})
}
