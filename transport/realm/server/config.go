package server

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/ferrymq/ferry/messaging"
)

// Where a server listens and keeps its data unless told otherwise.
const (
	DefaultAddress = "127.0.0.1:17352"
	DefaultDataDir = "ferry-data"
)

// A Config sets up a Server. The zero value is a server without
// authentication, for this machine alone, that stores in DefaultDataDir.
type Config struct {
	// DataDir holds the store, and is created if missing.
	DataDir string
	// InMemory stores nothing: all is lost when the server stops.
	InMemory bool

	Auth Auth
	// AllowUnauthenticated serves other machines although Auth is off.
	AllowUnauthenticated bool
	// AllowedOrigins are the web origins, such as "https://app.example.com",
	// whose pages may connect besides the server's own. "*" is any.
	AllowedOrigins []string
	// AllowedHosts are the DNS names, besides localhost, by which a loopback
	// address may be reached while some realm admits clients with no secret.
	AllowedHosts []string
	// TLS makes Serve speak HTTPS.
	TLS *tls.Config
	// DisableAPI turns off every HTTP endpoint but /health.
	DisableAPI bool

	Limits Limits
	// A tyo-mq client is pinged every PingInterval (5 s), and dropped once it
	// has been silent for PingTimeout (10 s) longer than that.
	PingInterval, PingTimeout time.Duration
	// DrainTimeout is how long Shutdown waits for clients to acknowledge what
	// they hold (5 s).
	DrainTimeout time.Duration

	// Logger gets the server's log. If it is nil, warnings go to stderr.
	Logger *zap.Logger
}

// Auth says who may connect. Its JSON is tyo-mq's "auth" block.
type Auth struct {
	// Enabled turns authentication on. While it is off everyone is admitted,
	// and only the secrets that sign commands have a use.
	Enabled bool    `json:"enabled"`
	Tokens  []Token `json:"tokens"`
	// JWTSecret verifies HS256 tokens, whose claims are "realm" and "role".
	JWTSecret string `json:"jwt_secret"`
	// Realms are the realms that exist, along with those that Tokens name.
	Realms map[string]Realm `json:"realms"`
	// AllowAnonymous sets Realm.AllowAnonymous for every realm.
	AllowAnonymous bool `json:"allow_anonymous"`
}

// A Token is a static credential.
type Token struct {
	Token string `json:"token"`
	// Realm is "default" if empty. An admin token has "*" and RoleAdmin.
	Realm string `json:"realm"`
	Role  Role   `json:"role"` // RoleBoth if empty
	// ClientID and ClientName label the token; it can be revoked by its ClientID.
	ClientID   string `json:"client_id"`
	ClientName string `json:"client_name"`
}

// A Realm says how clients without a token get in. The zero value admits none.
type Realm struct {
	// Required, if false, admits anyone to do anything in the realm.
	Required *bool `json:"required"`
	// Key is the pre-shared key that admits consumers.
	Key string `json:"key"`
	// RequireKey, if false, admits consumers that have no key.
	RequireKey *bool `json:"require_key"`
	// RequireAcceptance, if false, admits producers too, with Key if there is one.
	RequireAcceptance *bool `json:"require_acceptance"`
	// ManagerKey signs the realm's commands and verifies its HS256 tokens.
	ManagerKey string `json:"manager_key"`
	// AllowAnonymous permits the names that tyo-mq clients make up when they
	// have none. The realm "default" always does.
	AllowAnonymous bool `json:"allow_anonymous"`
}

// A Role says what a client may do in its realm.
type Role string

// The roles.
const (
	RoleProducer Role = "producer" // publish
	RoleConsumer Role = "consumer" // subscribe and acknowledge
	RoleBoth     Role = "both"
	RoleManager  Role = "manager" // both, and administer the realm's queues
	RoleAdmin    Role = "admin"   // a manager, and with realm "*" of every realm
)

// Limits bound what clients can cost. Zero means the default; sizes are bytes.
type Limits struct {
	MaxMessageSize        int `json:"max_message_size"`        // a body, chunks joined; 16 MiB, which is also the most
	MaxJSONDepth          int `json:"max_json_depth"`          // of a tyo-mq message; 100
	MaxConnections        int `json:"max_connections"`         // 16,384
	MaxNames              int `json:"max_names"`               // on one connection; 1,024
	MaxSubscriptions      int `json:"max_subscriptions"`       // on one connection; 100,000
	MaxRealmSubscriptions int `json:"max_realm_subscriptions"` // a realm's queues, and its tyo-mq subscriptions; 1,000,000 each
	MaxRealms             int `json:"max_realms"`              // in use at once; 1,024
	MaxOutputBytes        int `json:"max_output_bytes"`        // waiting for one client to read them; 64 MiB
	MaxBytesBeforeAuth    int `json:"max_bytes_before_auth"`   // 64 KiB
	MaxStoreBytes         int `json:"max_store_bytes"`         // of the store's file; no limit but the disk

	AuthTimeout time.Duration `json:"-"` // from connecting to being admitted; 10 s
}

func (c Config) withDefaults() Config {
	l := &c.Limits
	l.MaxMessageSize = cmp.Or(l.MaxMessageSize, messaging.MaxBodySize)
	l.MaxJSONDepth = cmp.Or(l.MaxJSONDepth, 100)
	l.MaxConnections = cmp.Or(l.MaxConnections, 16384)
	l.MaxNames = cmp.Or(l.MaxNames, 1024)
	l.MaxSubscriptions = cmp.Or(l.MaxSubscriptions, 100_000)
	l.MaxRealmSubscriptions = cmp.Or(l.MaxRealmSubscriptions, 1_000_000)
	l.MaxRealms = cmp.Or(l.MaxRealms, 1024)
	l.MaxOutputBytes = cmp.Or(l.MaxOutputBytes, 64<<20)
	l.MaxBytesBeforeAuth = cmp.Or(l.MaxBytesBeforeAuth, 64<<10)
	l.AuthTimeout = cmp.Or(l.AuthTimeout, 10*time.Second)
	c.PingInterval = cmp.Or(c.PingInterval, 5*time.Second)
	c.PingTimeout = cmp.Or(c.PingTimeout, 10*time.Second)
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 5*time.Second)
	c.DataDir = cmp.Or(c.DataDir, DefaultDataDir)
	if c.Logger == nil {
		encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
		c.Logger = zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), zap.WarnLevel))
	}
	return c
}

// maxJSONDepth keeps the recursion over a message within a small stack.
const maxJSONDepth = 1000

func (c Config) validate() error {
	l := c.Limits
	for name, value := range map[string]int64{
		"limits.max_message_size": int64(l.MaxMessageSize), "limits.max_json_depth": int64(l.MaxJSONDepth),
		"limits.max_connections": int64(l.MaxConnections), "limits.max_names": int64(l.MaxNames),
		"limits.max_subscriptions": int64(l.MaxSubscriptions), "limits.max_realm_subscriptions": int64(l.MaxRealmSubscriptions),
		"limits.max_realms": int64(l.MaxRealms), "limits.max_output_bytes": int64(l.MaxOutputBytes),
		"limits.max_bytes_before_auth": int64(l.MaxBytesBeforeAuth), "limits.auth_timeout": int64(l.AuthTimeout),
		"limits.max_store_bytes": int64(l.MaxStoreBytes),
		"ping_interval":          int64(c.PingInterval), "ping_timeout": int64(c.PingTimeout), "drain_timeout": int64(c.DrainTimeout),
	} {
		if value < 0 {
			return fmt.Errorf("%s is negative; leave it out for the default", name)
		}
	}
	switch {
	case l.MaxMessageSize > messaging.MaxBodySize:
		return fmt.Errorf("limits.max_message_size can be at most %d", messaging.MaxBodySize)
	case l.MaxJSONDepth > maxJSONDepth:
		return fmt.Errorf("limits.max_json_depth can be at most %d", maxJSONDepth)
	case c.InMemory && c.DataDir != "":
		return errors.New("a server in memory has no data directory; set one or the other")
	case c.TLS != nil && len(c.TLS.Certificates) == 0 && c.TLS.GetCertificate == nil && c.TLS.GetConfigForClient == nil:
		return errors.New("the TLS configuration has no certificate")
	}
	if _, err := newGate(c); err != nil {
		return err
	}
	return c.Auth.validate()
}

func (a Auth) validate() error {
	if err := checkSecret("auth.jwt_secret", a.JWTSecret); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(a.Realms)) {
		if err := checkRealmName(name); err != nil {
			return fmt.Errorf("auth.realms: %w", err)
		}
		if err := a.Realms[name].validate(); err != nil {
			return fmt.Errorf("auth.realms[%q].%w", name, err)
		}
	}
	seen := make(map[string]int)
	for i, t := range a.Tokens {
		if t.Token == "" {
			return fmt.Errorf("auth.tokens[%d].token is missing", i)
		}
		if first, ok := seen[t.Token]; ok {
			return fmt.Errorf("auth.tokens[%d] repeats the token of auth.tokens[%d]", i, first)
		}
		seen[t.Token] = i
		if err := cmp.Or(checkSecret("token", t.Token), t.identity().check()); err != nil {
			return fmt.Errorf("auth.tokens[%d]: %w", i, err)
		}
	}
	return nil
}

func (r Realm) validate() error {
	switch {
	case r.Key != "" && r.Key == r.ManagerKey:
		return errors.New("key is the same as manager_key, which would let every consumer manage the realm")
	case r.RequireKey != nil && *r.RequireKey && r.Key == "":
		return errors.New("require_key is true, but there is no key")
	}
	return cmp.Or(checkSecret("key", r.Key), checkSecret("manager_key", r.ManagerKey))
}

func (t Token) identity() identity {
	return identity{Realm: cmp.Or(t.Realm, defaultRealm), Role: cmp.Or(t.Role, RoleBoth)}
}

func checkSecret(field, secret string) error {
	if secret != strings.TrimSpace(secret) {
		return fmt.Errorf("%s begins or ends with white space; remove it", field)
	}
	return nil
}

func checkRealmName(name string) error {
	switch {
	case name == everyRealm:
		return errors.New(`realm "*" is for admin tokens alone`)
	case name == "" || len(name) > messaging.MaxNameSize:
		return fmt.Errorf("a realm's name must have 1 to %d bytes", messaging.MaxNameSize)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) || name != strings.TrimSpace(name):
		return fmt.Errorf("realm name %q has a control character or surrounding space", name)
	}
	return nil
}

// ErrExposed reports an address that other machines can reach, on a server
// with neither Auth.Enabled nor AllowUnauthenticated.
var ErrExposed = errors.New("authentication is off, so the server listens only on loopback")

// Listen opens a TCP listener for Serve, on DefaultAddress if address is empty.
// It fails with ErrExposed before binding an address that c may not serve.
func (c Config) Listen(address string) (net.Listener, error) {
	addr, err := net.ResolveTCPAddr("tcp", cmp.Or(strings.TrimSpace(address), DefaultAddress))
	if err != nil {
		return nil, fmt.Errorf("listen address: %w; write it as HOST:PORT, such as %s", err, DefaultAddress)
	}
	if err := c.checkAddress(addr); err != nil {
		return nil, err
	}
	return net.Listen("tcp", addr.String())
}

func (c Config) checkAddress(addr net.Addr) error {
	if tcp, ok := addr.(*net.TCPAddr); ok && !tcp.IP.IsLoopback() && !c.Auth.Enabled && !c.AllowUnauthenticated {
		return fmt.Errorf("%s is open to other machines: %w; set auth.enabled, or allow_unauthenticated to let anyone in", addr, ErrExposed)
	}
	return nil
}
